#include "dryfit/compare.h"

#include "cli/command.h"
#include "cli/output.h"

namespace dryfit::cli {
namespace {

class CompareCommand final : public Subcommand {
 public:
  void declare(Parser& parser) override {
    parser.argument("BEFORE", before_, "A Recording, which estimate and run write with --save");
    parser.argument("AFTER", after_, "The Recording to compare with it");
    parser.option(
        "--max-growth", "LIMIT", [this](const std::string& text) { max_growth_ = parse_growth(text); },
        "Exit with 1 if the peak of allocated memory grew by more, such as 5% or 200MiB");
    output_.declare_formats(parser);
  }

  int run() override {
    output_.check({before_, after_});
    const Estimate before = load_estimate(before_);
    const Comparison comparison = compare(before, load_estimate(after_), max_growth_);
    output_.write(comparison, to_text(comparison));
    return comparison.passed ? 0 : 1;
  }

 private:
  std::string before_;
  std::string after_;
  std::optional<Growth> max_growth_;
  Output output_;
};

}  // namespace

std::unique_ptr<Subcommand> compare_command() { return std::make_unique<CompareCommand>(); }

}  // namespace dryfit::cli
