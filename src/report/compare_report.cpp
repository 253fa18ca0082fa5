#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "dryfit/compare.h"
#include "dryfit/units.h"
#include "report/document.h"
#include "report/estimate_json.h"
#include "report/estimate_wording.h"
#include "report/table.h"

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

struct ComparedFigure {
  std::string name;
  Unit unit;
  Json before;
  Json after;

  [[nodiscard]] std::string change() const { return relative_change(before, after); }
};

std::vector<ComparedFigure> compared_figures(const Comparison& comparison) {
  std::vector<ComparedFigure> figures;
  const auto add = [&](const char* name, Unit unit, const auto& of) {
    ComparedFigure figure{name, unit, of(comparison.before), of(comparison.after)};
    if (!figure.before.is_null() && !figure.after.is_null()) figures.push_back(std::move(figure));
  };
  add("Peak allocated", Unit::bytes, [](const Estimate& side) { return side.memory.peak_allocated_bytes; });
  add("Peak reserved", Unit::bytes, [](const Estimate& side) { return side.memory.peak_reserved_bytes; });
  add("Saved for backward", Unit::bytes,
      [](const Estimate& side) { return json_or_null(side.memory.saved_for_backward_bytes); });
  add("Parameters", Unit::count, [](const Estimate& side) { return side.model.parameters; });
  add("Work per step", Unit::flops, [](const Estimate& side) { return side.flops.forward + side.flops.backward; });
  add("Predicted step", Unit::seconds,
      [](const Estimate& side) { return side.time ? Json(side.time->step_seconds) : Json(); });
  return figures;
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

std::string changes_text(std::string_view title, const std::vector<MemoryChange>& changes) {
  constexpr std::size_t kMostRows = 8;
  if (changes.empty()) return "";
  Table table("rrrl");
  table.add({"change", "before", "after"});
  std::int64_t rest = 0;
  for (std::size_t index = 0; index < changes.size(); ++index) {
    const MemoryChange& change = changes[index];
    if (index >= kMostRows) {
      rest += change.change_bytes();
      continue;
    }
    table.add({format_byte_change(change.change_bytes()), format_bytes(change.before_bytes),
               format_bytes(change.after_bytes), shorten(change.name, 72)});
  }
  if (changes.size() > kMostRows) {
    table.add({format_byte_change(rest), "", "", fmt::format("{} more", changes.size() - kMostRows)});
  }
  return fmt::format("\n{}\n{}", title, table.text("  "));
}

Json changes_json(const std::vector<MemoryChange>& changes) {
  Json list = Json::array();
  for (const MemoryChange& change : changes) {
    list.push_back({{"name", change.name},
                    {"before_bytes", change.before_bytes},
                    {"after_bytes", change.after_bytes},
                    {"change_bytes", change.change_bytes()}});
  }
  return list;
}

Section changes_section(const std::string& noun, const std::vector<MemoryChange>& changes, bool charted) {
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
          .chart = charted ? bar_chart(3) : Json()};
}

}  // namespace

std::string to_text(const Comparison& comparison) {
  std::string text = wrap("Before: ", heading(*comparison.before.recording)) +
                     wrap("After:  ", heading(*comparison.after.recording)) +
                     wrap("", changed_settings_text(comparison)) + "\n";
  for (const std::string& sentence : growth_verdict(comparison)) text += wrap("", sentence);
  for (const std::string& note : comparison.notes) text += wrap("", note);
  Table table("lrrr");
  table.add({"", "before", "after"});
  for (const ComparedFigure& figure : compared_figures(comparison)) {
    table.add({figure.name, format_cell(figure.before, figure.unit), format_cell(figure.after, figure.unit),
               figure.change()});
  }
  return text + "\n" + table.text("  ") + changes_text("At the peak, by category", comparison.categories) +
         changes_text("By module", comparison.modules) + changes_text("By tensor", comparison.tensors);
}

std::string to_json(const Comparison& comparison) {
  Json settings = Json::array();
  for (const SettingChange& setting : comparison.settings) {
    settings.push_back({{"name", setting.name}, {"before", setting.before}, {"after", setting.after}});
  }
  return dump_json({{"schema", kJsonSchema},
                    {"passed", comparison.passed},
                    {"complete", comparison.complete},
                    {"growth_bytes", comparison.growth_bytes},
                    {"allowed_bytes", json_or_null(comparison.allowed_bytes)},
                    {"settings", std::move(settings)},
                    {"categories", changes_json(comparison.categories)},
                    {"modules", changes_json(comparison.modules)},
                    {"tensors", changes_json(comparison.tensors)},
                    {"notes", comparison.notes},
                    {"before", estimate_to_json(comparison.before)},
                    {"after", estimate_to_json(comparison.after)}});
}

Document document_of(const Comparison& comparison) {
  const Recording& after = *comparison.after.recording;
  Document document{.title = after.title + ": before and after",
                    .subtitle = changed_settings_text(comparison),
                    .verdict = growth_verdict(comparison),
                    .sections = {changes_section("category", comparison.categories, false),
                                 changes_section("module", comparison.modules, true),
                                 changes_section("tensor", comparison.tensors, false)},
                    .main_section = "module",
                    .notes_title = "Notes",
                    .notes = comparison.notes,
                    .footer = provenance(after)};
  if (comparison.allowed_bytes) document.tone = comparison.passed ? Document::Tone::good : Document::Tone::bad;
  for (const ComparedFigure& figure : compared_figures(comparison)) {
    const std::string change = figure.change();
    document.figures.push_back({figure.name, format_cell(figure.after, figure.unit),
                                figure.before == figure.after
                                    ? "unchanged"
                                    : std::string(trim(change + " from " + format_cell(figure.before, figure.unit)))});
  }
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
