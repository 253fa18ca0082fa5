#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/ranks.h"
#include "dryfit/study.h"

namespace dryfit::cli {
namespace {

class MeasureCommand final : public Subcommand {
 public:
  void declare(Parser& parser) override {
    parser.arguments("MODEL", models_, "One or more models, as for estimate");
    parser.options(CommandName::measure, request_);
    output_.declare_formats(parser);
    output_.declare_save(parser, "the results as JSON");
  }

  int run() override {
    MeasureOptions& how = request_.measure;
    if (how.restart && how.results_dir.empty()) throw UsageError("--restart applies to --results-dir. Give both.");
    const Ranks ranks(output_, "measure");
    if (ranks.launch() && !how.results_dir.empty()) how.results_dir /= fmt::format("rank{}", ranks.launch()->rank);
    output_.check();
    how.progress = [](const std::string& line) { tell(printable(line)); };
    const Study study = diverted([&] { return engine().measure(models_, request_.values, how); });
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
  Request request_ = {{.values = {.optimizer = "none"}}};
  Output output_;
};

}  // namespace

std::unique_ptr<Subcommand> measure_command() { return std::make_unique<MeasureCommand>(); }

}  // namespace dryfit::cli
