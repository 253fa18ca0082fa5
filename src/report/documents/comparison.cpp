#include <fmt/format.h>
#include "base/text.h"
#include "dryfit/units.h"
#include "report/documents/wording.h"

namespace dryfit {
namespace {

/// "+4.2%"; empty where nothing changed or there was nothing before.
std::string relative_change(double before, double after) {
  if (before == 0 || before == after) return "";
  const double change = 100 * (after - before) / before;
  return std::abs(change) < 0.1 ? fmt::format("{:+.1g}%", change) : fmt::format("{:+.1f}%", change);
}

std::vector<std::string> growth_verdict(const Comparison& comparison) {
  const std::int64_t before = comparison.before.memory.peak_allocated_bytes;
  const std::int64_t after = comparison.after.memory.peak_allocated_bytes;
  const std::string share = relative_change(static_cast<double>(before), static_cast<double>(after));
  std::string text = before == after
                         ? fmt::format("The peak is unchanged at {}", format_bytes(after))
                         : fmt::format("The peak {} by {}{}, from {} to {}", after > before ? "grew" : "fell",
                                       format_bytes(std::abs(after - before)), share.empty() ? "" : " (" + share + ")",
                                       format_bytes(before), format_bytes(after));
  if (!comparison.complete) {
    text = "NO VERDICT: a run stopped early, so its peak is unknown";
  } else if (comparison.allowed_bytes) {
    text = fmt::format("{}: {}. It may grow by {}", comparison.passed ? "PASSED" : "FAILED", "t" + text.substr(1),
                       format_bytes(*comparison.allowed_bytes));
  }
  std::vector<std::string> sentences = {text + "."};
  if (comparison.complete && comparison.before.fits != comparison.after.fits) {
    sentences.push_back(fmt::format("The step {} on {}.", comparison.after.fits ? "now fits" : "no longer fits",
                                    comparison.after.recording->gpu.name));
  }
  return sentences;
}

/// The page has the main figures as cards, and a terminal as a table.
void add_compared_figures(Document& document, const Comparison& comparison) {
  Sheet sheet{
      {{"figure"}, {"before", "before", Unit::count}, {"after", "after", Unit::count}, {"change", "", Unit::share}}};
  const auto add = [&](const char* name, Unit unit, const auto& of) {
    const Json before = of(comparison.before);
    const Json after = of(comparison.after);
    if (before.is_null() || after.is_null()) return;
    const std::string change = relative_change(before, after);
    const std::string was = format_cell(before, {.unit = unit});
    const std::string is = format_cell(after, {.unit = unit});
    sheet.rows.push_back({name, was, is, change});
    document.figures.push_back({name, is, before == after ? "unchanged" : std::string(trim(change + " from " + was))});
  };
  add("Peak allocated", Unit::bytes, [](const Estimate& side) { return side.memory.peak_allocated_bytes; });
  add("Peak reserved", Unit::bytes, [](const Estimate& side) { return side.memory.peak_reserved_bytes; });
  add("Saved for backward", Unit::bytes,
      [](const Estimate& side) { return json_or_null(side.memory.saved_for_backward_bytes); });
  add("Parameters", Unit::count, [](const Estimate& side) { return side.model.parameters; });
  add("Work per step", Unit::flops, [](const Estimate& side) { return side.flops.forward + side.flops.backward; });
  add("Predicted step", Unit::seconds,
      [](const Estimate& side) { return side.time ? Json(side.time->step_seconds) : Json(); });
  document.sections.push_back({.sheet = std::move(sheet), .shown = Shown::terminal});
}

std::string changed_settings_text(const Comparison& comparison) {
  std::vector<std::string> parts;
  const auto shown = [](const std::string& value) { return value.empty() ? "unset" : value; };
  parts.reserve(comparison.settings.size());
  for (const SettingChange& setting : comparison.settings) {
    parts.push_back(fmt::format("{} {} -> {}", setting.name, shown(setting.before), shown(setting.after)));
  }
  return parts.empty() ? "The settings are the same." : fmt::format("Changed: {}.", join(parts, ", "));
}

Section changes_section(const std::string& noun, const std::vector<MemoryChange>& changes) {
  Sheet sheet{{{noun, noun},
               {"before_bytes", "before", Unit::bytes},
               {"after_bytes", "after", Unit::bytes},
               {"change_bytes", "change", Unit::byte_change}}};
  for (const MemoryChange& change : changes) {
    sheet.rows.push_back({change.name, change.before_bytes, change.after_bytes, change.change_bytes()});
  }
  return {.id = noun,
          .title = "Change at the peak, by " + noun,
          .sheet = std::move(sheet),
          .brief = {.columns = {"change_bytes", "before_bytes", "after_bytes", noun},
                    .rows = 8,
                    .totals = {"change_bytes"}},
          .chart = noun == "module" ? bar_chart("change_bytes") : Json()};
}

}  // namespace

Document document_of(const Comparison& comparison) {
  const Recording& after = *comparison.after.recording;
  Document document{.title = after.title + ", before and after",
                    .details = {"Before: " + heading(*comparison.before.recording), "After:  " + heading(after),
                                changed_settings_text(comparison)},
                    .verdict = growth_verdict(comparison),
                    .footer = provenance(after)};
  if (comparison.allowed_bytes) document.tone = comparison.passed ? Document::Tone::good : Document::Tone::bad;
  document.verdict.insert(document.verdict.end(), comparison.notes.begin(), comparison.notes.end());
  add_compared_figures(document, comparison);
  document.sections.push_back(changes_section("category", comparison.categories));
  document.csv = document.sections.emplace_back(changes_section("module", comparison.modules)).sheet;
  document.sections.push_back(changes_section("tensor", comparison.tensors));
  return document;
}

std::string check_fits(const Estimate& estimate, const Budget& budget) {
  const std::int64_t peak = estimate.memory.peak_allocated_bytes;
  if (!estimate.fits) return fmt::format("{}\n\n{}", printable(verdict(estimate).front()), to_text(estimate));
  if (budget.max_peak_bytes && peak > *budget.max_peak_bytes) {
    return fmt::format("The peak of {} is over the limit of {} by {}.\n\n{}", format_bytes(peak),
                       format_bytes(*budget.max_peak_bytes), format_bytes(peak - *budget.max_peak_bytes),
                       to_text(estimate));
  }
  if (!budget.baseline) return "";
  const Comparison comparison = compare(*budget.baseline, estimate, budget.max_growth);
  return comparison.passed ? "" : fmt::format("{}\n\n{}", growth_verdict(comparison).front(), to_text(comparison));
}

}  // namespace dryfit
