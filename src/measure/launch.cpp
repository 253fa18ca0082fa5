#include "measure/launch.h"

#include <ATen/Context.h>
#include <fmt/format.h>

#include <cstdlib>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "workload/torch_errors.h"

namespace dryfit {
namespace {

std::string launcher_setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::int64_t launcher_number(const char* name) { return std::strtol(launcher_setting(name).c_str(), nullptr, 10); }

}  // namespace

std::optional<Launch> Launch::join() {
  const Launch launch{launcher_number("RANK"), launcher_number("WORLD_SIZE"), launcher_number("LOCAL_RANK")};
  if (launch.world_size < 2 || launcher_setting("TORCHELASTIC_RUN_ID").empty()) return std::nullopt;
  if (at::hasCUDA() && launch.local_rank < at::detail::getCUDAHooks().deviceCount()) {
    at::detail::getCUDAHooks().setCurrentDevice(static_cast<c10::DeviceIndex>(launch.local_rank));
  }
  return launch;
}

std::vector<std::string> Launch::gather(const std::string& text) const {
  const auto key = [](std::int64_t sender) {
    return fmt::format("dryfit/{}/{}", launcher_number("TORCHELASTIC_RESTART_COUNT"), sender);
  };
  return with_plain_errors("Gathering the ranks' results", [&] {
    c10d::TCPStoreOptions options;
    options.port = static_cast<std::uint16_t>(launcher_number("MASTER_PORT"));
    options.isServer = rank == 0 && launcher_setting("TORCHELASTIC_USE_AGENT_STORE") != "True";
    options.multiTenant = true;  // The model's own process group may be on the same port.
    options.timeout = std::chrono::hours(1);
    c10d::TCPStore store(launcher_setting("MASTER_ADDR"), options);
    store.set(key(rank), {text.begin(), text.end()});
    store.wait({key(rank)});
    std::vector<std::string> texts;
    for (std::int64_t sender = 0; rank == 0 && sender < world_size; ++sender) {
      const std::vector<std::uint8_t> bytes = store.get(key(sender));
      texts.emplace_back(bytes.begin(), bytes.end());
    }
    return texts;
  });
}

}  // namespace dryfit
