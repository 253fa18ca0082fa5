#include "dryfit/run.h"

#include <algorithm>

#include "base/text.h"
#include "cli/command.h"
#include "cli/output.h"

namespace dryfit::cli {
namespace {

class RunCommand final : public Command {
 public:
  void declare(Parser& parser) override {
    parser.rest("SCRIPT", command_, "The script, or -m MODULE, and its arguments. dryfit's options come before it");
    options_.device.job.world_size = kNotGiven;
    declare_job_options(parser, options_.device.job);
    declare_gpu_options(parser, options_.device.gpu, options_.device.memory, options_.device.allocator);
    parser.option(
        "--steps", "N|all",
        [this](const std::string& text) {
          options_.waits_for_every_optimizer = false;
          options_.steps = lower_case(text) == "all" ? std::nullopt : std::optional(parse_integer("--steps", text));
        },
        "Stop when an optimizer step beyond these would begin (default 3)");
    parser.flag("--layers", layers_, "Add a table of every layer");
    output_.declare_json(parser);
    output_.declare_save(parser, "the Recording");
  }

  int run() override {
    output_.check();
    std::int64_t& world_size = options_.device.job.world_size;
    options_.as_torchrun = world_size != kNotGiven;
    if (world_size == kNotGiven) world_size = 1;
    // The script may change the current folder.
    const std::filesystem::path save = output_.save.empty() ? "" : std::filesystem::absolute(output_.save);
    std::optional<DivertedStdout> diverted;
    if (output_.json) diverted.emplace();
    const RunResult result = dryfit::run(command_, options_);
    diverted.reset();
    if (options_.device.gpu == kDefaultGpu && script_is_given_a_card()) {
      tell("dryfit: the --gpu after the script went to the script. dryfit's own options come before it.");
    }
    // In this order a failed save keeps the report, and a failed print keeps the file.
    if (!output_.json) tell("\n" + to_text(result.estimate, layers_));
    if (!save.empty()) result.estimate.recording->save(save, output_.force);
    if (output_.json) print(to_json(result.estimate));
    return result.status;
  }

 private:
  [[nodiscard]] bool script_is_given_a_card() const {
    const auto option = std::ranges::find(command_, "--gpu");
    const auto names_it = [&](const Gpu& gpu) { return gpu.name == lower_case(*std::next(option)); };
    return command_.end() - option > 1 && std::ranges::any_of(gpus(), names_it);
  }

  std::vector<std::string> command_;
  RunOptions options_;
  bool layers_ = false;
  Output output_;
};

}  // namespace

std::unique_ptr<Command> run_command() { return std::make_unique<RunCommand>(); }

}  // namespace dryfit::cli
