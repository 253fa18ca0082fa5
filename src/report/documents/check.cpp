#include "report/documents/check.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/analysis/real_comparison.h"
#include "dryfit/check.h"
#include "dryfit/units.h"
#include "report/documents/wording.h"

namespace dryfit {
namespace {

Json compared_row(const std::string& name, const ComparedFigure& figure, Unit unit) {
  const auto cell = [&](std::optional<double> value) {
    return value ? format_cell(json_count(*value), {.unit = unit}) : "";
  };
  const bool has_both = figure.predicted && figure.real && *figure.real > 0;
  return {name, cell(figure.real), cell(figure.predicted),
          has_both ? fmt::format("{:+.1f}%", 100 * ((*figure.predicted / *figure.real) - 1)) : ""};
}

Sheet compared_sheet(const std::string& first_column) {
  return {.columns = {{first_column, first_column}, {"real", "real"}, {"predicted", "predicted"}, {"error", "error"}}};
}

std::vector<std::string> check_remarks(const Estimate& estimate, const RealRun& real) {
  std::vector<std::string> remarks;
  if (!real.failure.empty()) remarks.push_back(real.failure + " Its figures cover what ran.");
  if (const auto steps = std::ssize(estimate.recording->steps); real.steps != steps) {
    remarks.push_back(fmt::format("The real peaks cover {} steps, and the predicted ones {}.", real.steps, steps));
  }
  if (real.step_seconds.empty()) {
    remarks.emplace_back("No real step was timed: the first three are left out.");
  } else {
    const auto [least, most] = std::ranges::minmax(real.step_seconds);
    remarks.push_back(fmt::format("The real step is the median of {}, from {} to {}, with any wait for data.",
                                  real.step_seconds.size(), format_seconds(least), format_seconds(most)));
  }
  remarks.emplace_back("The real context includes what other processes hold on the card.");
  if (real.operation_seconds.empty())
    remarks.emplace_back("The profiler saw no kernels, so no operations are compared.");
  return remarks;
}

}  // namespace

std::vector<Section> check_sections(const Estimate& estimate) {
  if (!estimate.recording->real_run) return {};
  const RealRun& real = *estimate.recording->real_run;
  const RealComparison comparison = compare_with_real_run(estimate, real);
  Section totals{.id = "check",
                 .title = "Beside the real GPU",
                 .lead = {settings_text(real.machine)},
                 .sheet = compared_sheet("figure"),
                 .remarks = check_remarks(estimate, real)};
  totals.sheet.rows = {compared_row("peak allocated", comparison.memory.at(0), Unit::bytes),
                       compared_row("peak reserved", comparison.memory.at(1), Unit::bytes),
                       compared_row("context", comparison.memory.at(2), Unit::bytes),
                       compared_row("step", comparison.step_seconds, Unit::seconds)};
  Section operations{.id = "check-operations",
                     .title = "The operations that differ most",
                     .sheet = compared_sheet("operation"),
                     .brief = {.rows = 10}};
  for (const ComparedFigure& figure : comparison.operations) {
    operations.sheet.rows.push_back(compared_row(figure.name, figure, Unit::seconds));
  }
  return {totals, operations};
}

std::string to_text(const Calibration& calibration) {
  Section table{.sheet = {.columns = {{"work", "work"},
                                      {"real_seconds", "real", Unit::seconds},
                                      {"seconds_before", "predicted before", Unit::seconds},
                                      {"seconds_after", "and now", Unit::seconds},
                                      {"parameter", "sets"}}},
                .brief = {.titled = false}};
  for (const CalibratedWork& work : calibration.work) {
    table.sheet.rows.push_back(
        {work.name, work.real_seconds, work.seconds_before, work.seconds_after,
         work.parameter.empty() ? "nothing: no sensible value gives that time" : work.parameter});
  }
  return to_text(Document{.title = "Calibration of " + calibration.gpu.product, .sections = {table}});
}

}  // namespace dryfit
