#include "dryfit/replay.h"

#include <algorithm>
#include <limits>

#include "cli/command.h"
#include "cli/output.h"
#include "dryfit/units.h"

namespace dryfit::cli {
namespace {

class ReplayCommand final : public Subcommand {
 public:
  void declare(Parser& parser) override {
    parser.argument("SNAPSHOT", file_, "A torch.cuda.memory._dump_snapshot file, or a trace of JSON lines");
    parser.option("--allocator", "SETTINGS", options_.allocator, "Allocator settings (default: the recorded ones)");
    parser.option(
        "--memory", "SIZE", [this](const std::string& text) { options_.memory_bytes = parse_memory(text); },
        "The most that the allocator may reserve (default unlimited)");
    parser.option(
        "--device", "N",
        [this](const std::string& text) {
          options_.device = static_cast<int>(
              std::clamp<std::int64_t>(parse_integer("--device", text), -1, std::numeric_limits<int>::max()));
        },
        "Which GPU of the snapshot (default: one that ran out, or the busiest)");
    output_.declare_formats(parser);
  }

  int run() override {
    output_.check({file_});
    const ReplayResult result = replay(file_, options_);
    output_.write(result, to_text(result));
    return 0;
  }

 private:
  std::string file_;
  ReplayOptions options_;
  Output output_;
};

}  // namespace

std::unique_ptr<Subcommand> replay_command() { return std::make_unique<ReplayCommand>(); }

}  // namespace dryfit::cli
