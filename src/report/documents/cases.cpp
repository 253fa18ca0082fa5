#include <fmt/format.h>
#include <algorithm>
#include "report/documents/wording.h"

namespace dryfit {
namespace {

Json case_row(const std::string& name, const Estimate& estimate, const Estimate* all) {
  const MemorySummary& memory = estimate.memory;
  const auto peak = [](const Estimate& of) { return static_cast<double>(of.memory.peak_allocated_bytes); };
  const bool both_timed = all != nullptr && all->time && estimate.time;
  return {name,
          estimate.model.trainable_parameters,
          memory.saved_for_backward_bytes.value_or(0),
          memory.forward_peak_bytes,
          memory.peak_allocated_bytes,
          all != nullptr ? ratio_cell(peak(estimate), peak(*all)) : Json(),
          estimate.fits ? "yes" : "NO",
          json_count(estimate.flops.forward + estimate.flops.backward),
          estimate.time ? Json(estimate.time->step_seconds) : Json(),
          both_timed ? ratio_cell(estimate.time->step_seconds, all->time->step_seconds) : Json()};
}

}  // namespace

Document document_of(const CaseComparison& comparison) {
  const auto found = std::ranges::find(comparison.rows, "all", &EstimatedCase::gradient_case);
  const Estimate* all = found != comparison.rows.end() && found->estimate ? &*found->estimate : nullptr;
  Section cases{
      .id = "cases",
      .title = "Predicted time against memory, per case",
      .sheet = {{{"case", "case"},
                 {"trainable_parameters", "trainable", Unit::count},
                 {"saved_for_backward_bytes", "saved", Unit::bytes},
                 {"forward_peak_bytes", "forward peak", Unit::bytes},
                 {"peak_allocated_bytes", "peak", Unit::bytes},
                 {"peak_to_all", "to all", Unit::ratio},
                 {"fits", "fits"},
                 {"flops", "work", Unit::flops},
                 {"step_seconds", "step, about", Unit::seconds},
                 {"time_to_all", "to all", Unit::ratio}}},
      .brief = {.titled = false},
      .chart = {{"kind", "scatter"}, {"label", "case"}, {"x", "peak_allocated_bytes"}, {"y", "step_seconds"}}};
  Document document{.title = comparison.model};
  std::vector<std::string> assumptions;
  for (const auto& [name, estimate, reason] : comparison.rows) {
    cases.sheet.rows.push_back(estimate ? case_row(name, *estimate, all) : Json::array({name, "skipped"}));
    if (!estimate) {
      cases.remarks.push_back(fmt::format("{} is skipped. {}", name, reason.value_or("")));
      continue;
    }
    const Recording& recording = *estimate->recording;
    if (document.footer.empty()) {
      document = {title_of(recording), settings_text(recording.settings, "case")};
      document.footer = provenance(recording);
    }
    for (const std::string& text : estimate->assumptions) {
      if (std::ranges::find(assumptions, text) == assumptions.end()) assumptions.push_back(text);
    }
  }
  document.sections = {cases, list_section(assumptions)};
  document.csv = cases.sheet;
  return document;
}

}  // namespace dryfit
