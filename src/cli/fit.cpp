#include "dryfit/fit.h"

#include "base/text.h"
#include "cli/command.h"
#include "cli/output.h"
#include "dryfit/registry.h"

namespace dryfit::cli {
namespace {

class FitCommand final : public Command {
 public:
  void declare(Parser& parser) override {
    parser.argument("MODEL", model_, kModelForms);
    parser.option("--vary", "batch|seq|world-size", vary_,
                  "The size to search for (default batch). With --batch alone, fit gives the ways to make that batch "
                  "fit. --gpu all gives a table over GPUs");
    options_.batch = kNotGiven;
    declare_model_options(parser, options_);
    declare_parallel_options(parser, options_);
    declare_gpu_options(parser, options_.gpu, options_.memory, options_.allocator);
    output_.declare_json(parser);
  }

  int run() override {
    const FitGoal goal = choose_goal(vary_, options_.batch != kNotGiven, options_.seq.has_value());
    if (options_.batch == kNotGiven) options_.batch = 1;
    print([&] {
      const DivertedStdout diverted;
      if (lower_case(options_.gpu) != "all") return report(fit(model_, options_, goal));
      return report(fit_on_every_gpu(*find_workload(model_), options_, goal));
    }());
    return 0;
  }

 private:
  template <typename Result>
  [[nodiscard]] std::string report(const Result& result) const {
    return output_.json ? to_json(result) : to_text(result);
  }

  std::string model_;
  std::string vary_;
  Options options_;
  Output output_;
};

}  // namespace

std::unique_ptr<Command> fit_command() { return std::make_unique<FitCommand>(); }

}  // namespace dryfit::cli
