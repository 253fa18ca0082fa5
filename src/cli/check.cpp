#include "dryfit/check.h"

#include <fmt/format.h>

#include "base/text.h"
#include "cli/command.h"
#include "cli/output.h"

namespace dryfit::cli {
namespace {

class CheckCommand final : public Subcommand {
 public:
  void declare(Parser& parser) override {
    parser.arguments("MODEL", models_, kModelForms, /*required=*/false);
    parser.after_dashes("COMMAND", command_, "A script or a launch line, as for run, in place of a MODEL");
    parser.options(CommandName::check, request_);
    output_.declare_formats(parser);
    output_.declare_save(parser, fmt::format("the prediction and the real figures (default {})", kUsualFile));
  }

  int run() override {
    if (models_.size() + (command_.empty() ? 0 : 1) != 1)
      throw UsageError("check takes one MODEL, or a command after --, as in: dryfit check -- train.py --batch-size 8");
    if (command_.empty()) request_.refuse_run_options();
    if (output_.save.empty()) output_.save = kUsualFile;
    machine_gpu();  // Without a card, that is the first thing to say.
    output_.check();
    if (!request_.given.contains("gpu")) request_.values.gpu = "auto";
    const Estimate result =
        diverted([&] { return command_.empty() ? engine().check(models_[0], request_.values) : check_the_command(); });
    result.recording->save(output_.save, output_.force);
    output_.write(result, to_text(result));
    tell(fmt::format("Saved {}. It holds shapes, names of layers and paths of source files, but no data or weights.",
                     printable(output_.save)));
    return result.recording->real_run.value_or(RealRun()).failure.empty() ? 0 : 1;
  }

 private:
  static constexpr auto kUsualFile = "dryfit-check.json.gz";

  [[nodiscard]] Estimate check_the_command() const {
    RunOptions options = request_.run_options();
    options.steps = request_.values.steps.value_or(kCheckedSteps);
    return dryfit::check_command(command_, options);
  }

  std::vector<std::string> models_;
  std::vector<std::string> command_;
  Request request_;
  Output output_;
};

}  // namespace

std::unique_ptr<Subcommand> check_command() { return std::make_unique<CheckCommand>(); }

}  // namespace dryfit::cli
