#include "sandbox/cache.h"

#include <fmt/format.h>

#include "cli/command.h"
#include "cli/output.h"
#include "dryfit/units.h"

namespace dryfit::cli {
namespace {

class CacheCommand final : public Subcommand {
 public:
  void declare(Parser& parser) override {
    parser.flag("--clear", clear_, "Delete all of it, and the scratch folders of earlier runs");
  }

  int run() override {
    sandbox::Cache cache;
    if (clear_) cache.clear();
    const auto [bytes, limit_bytes] = cache.size();
    print(fmt::format("The cache in {} holds {}, of at most {}. DRYFIT_CACHE_SIZE sets that limit.",
                      printable(sandbox::own_folder().string()), format_bytes(bytes), format_bytes(limit_bytes)));
    return 0;
  }

 private:
  bool clear_ = false;
};

}  // namespace

std::unique_ptr<Subcommand> cache_command() { return std::make_unique<CacheCommand>(); }

}  // namespace dryfit::cli
