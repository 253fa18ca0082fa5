#include "base/text.h"
#include "cli/command.h"
#include "cli/output.h"

namespace dryfit::cli {
namespace {

class FitCommand final : public Command {
 public:
  void declare(Parser& parser) override {
    parser.argument("MODEL", model_, kModelForms);
    parser.option("--vary", "batch|seq|world-size", vary_,
                  "The size to search for (default batch). With --batch alone, fit gives the ways to make that batch "
                  "fit. --gpu all gives a table over GPUs");
    parser.options(CommandName::fit, options_);
    output_.declare_formats(parser);
  }

  int run() override {
    output_.check();
    const Options& options = options_.values;
    const FitGoal goal = engine().choose_goal(vary_, options_.given.contains("batch"), options_.given.contains("seq"));
    if (lower_case(options.gpu) == "all") {
      write(diverted([&] { return engine().fit_on_every_gpu(*engine().find_workload(model_), options, goal); }));
    } else {
      write(diverted([&] { return engine().fit(model_, options, goal); }));
    }
    return 0;
  }

 private:
  void write(const Reportable& result) const { output_.write(result, render(result, Format::text)); }

  std::string model_;
  std::string vary_;
  GivenOptions options_;
  Output output_;
};

}  // namespace

std::unique_ptr<Command> fit_command() { return std::make_unique<FitCommand>(); }

}  // namespace dryfit::cli
