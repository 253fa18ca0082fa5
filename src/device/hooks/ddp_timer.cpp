// DDP times its steps with CUDA events of its own, which go straight to the driver. It makes its timer from a registry
// that has no way to take an entry out, so this file reaches the registry's table.

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "compat/private_members.h"
#include "device/hooks/installation.h"

namespace dryfit::device {
namespace {

struct NoTimer final : c10d::Timer {
  std::optional<std::int64_t> measureDifference(Event /*start*/, Event /*end*/) override { return std::nullopt; }
};

}  // namespace

void install_ddp_timer(Installation& installation) {
  compat::TimerTable& table = compat::table_of(*c10d::TimerRegistry());
  installation.on_removal([&table, original = table] { table = original; });
  table[c10::kCUDA] = [](c10::Device /*device*/) { return std::make_unique<NoTimer>(); };
}

}  // namespace dryfit::device
