#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/ranks.h"
#include "dryfit/gradient_case.h"
#include "dryfit/study.h"

namespace dryfit::cli {
namespace {

std::vector<double> parse_factors(const std::string& text) {
  std::vector<double> factors;
  for (const std::string& part : split(text, ',')) factors.push_back(parse_real("--factors", part));
  return factors;
}

class MeasureCommand final : public Command {
 public:
  void declare(Parser& parser) override {
    parser.arguments("MODEL", models_, "One or more models, as for estimate");
    parser.options(CommandName::measure, options_);
    parser.option(
        "--cases", "LIST", [this](const std::string& text) { how_.cases = parse_case_list(text); },
        "The cases to compare, such as all,input,conv,norm,surgical-first");
    parser.option("--optimizer", "none", optimizer_, "A measured step has no optimizer");
    parser.option("--device", "NAME", how_.device, "cpu, cuda or cuda:N (default: a GPU if there is one)");
    parser.option("--repeats", how_.repeats, "Timed steps per case (default 5)");
    parser.option("--warmup", how_.warmup, "Untimed steps per case (default 1)");
    parser.flag("--what-if", how_.what_if, "Say what the weight gradients cost, and what cheaper ones would buy");
    parser.option("--weights", "KIND", how_.weights, "For --what-if: conv, linear or both (default: the commoner)");
    parser.option(
        "--factors", "LIST", [this](const std::string& text) { how_.factors = parse_factors(text); },
        "For --what-if: the fractions of their cost to try (default 0.9,0.5,0.1,0.01)");
    parser.option(
        "--results-dir", "FOLDER", [this](const std::string& text) { how_.results_dir = text; },
        "Write CSV and JSON there after each case, and resume from them");
    parser.flag("--restart", how_.restart, "Replace the results in --results-dir, instead of resuming from them");
    output_.declare_formats(parser);
    output_.declare_save(parser, "the results as JSON");
  }

  int run() override {
    if (optimizer_ != "none") {
      throw UsageError("measure times forward, loss and backward alone. Drop --optimizer, or use dryfit profile.");
    }
    if (how_.restart && how_.results_dir.empty()) throw UsageError("--restart applies to --results-dir. Give both.");
    const Ranks ranks(output_, "measure");
    if (ranks.launch() && !how_.results_dir.empty()) how_.results_dir /= fmt::format("rank{}", ranks.launch()->rank);
    output_.check();
    how_.progress = [](const std::string& line) { tell(printable(line)); };
    const Study study = diverted([&] { return engine().measure(models_, options_.values, how_); });
    if (!output_.save.empty()) study.save(output_.save, output_.force);
    std::vector<RankFigures> figures;
    for (const MeasuredCase& row : study.rows) {
      if (row.skipped || !row.memory) continue;
      figures.push_back({row.model + " " + row.gradient_case, row.seconds.median(), row.memory->peak_bytes});
    }
    ranks.print_report(study, to_text(study), figures);
    if (!std::ranges::all_of(study.rows, &MeasuredCase::failed)) return 0;
    throw Error("No case could be measured. " + study.rows.front().skipped.value_or(""));
  }

 private:
  std::vector<std::string> models_;
  GivenOptions options_ = {.values = {.optimizer = "none"}};
  std::string optimizer_ = "none";
  MeasureOptions how_;
  Output output_;
};

}  // namespace

std::unique_ptr<Command> measure_command() { return std::make_unique<MeasureCommand>(); }

}  // namespace dryfit::cli
