#include <fmt/format.h>
#include <algorithm>
#include <map>
#include "base/text.h"
#include "dryfit/units.h"
#include "report/documents/wording.h"

namespace dryfit {
namespace {

bool has_steps(const Profile& profile) { return profile.schedule || profile.total_steps > 1; }

/// "3-5, 7-9"
std::string step_ranges(const std::vector<std::int64_t>& steps) {
  std::vector<std::string> ranges;
  for (std::size_t first = 0, last = 0; first < steps.size(); first = ++last) {
    while (last + 1 < steps.size() && steps[last + 1] == steps[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(steps[first]) : fmt::format("{}-{}", steps[first], steps[last]));
  }
  return join(ranges, ", ");
}

Section phases_section(const Profile& profile) {
  const auto& steps = profile.step_seconds;
  const double mean = Samples{steps}.mean();
  const auto [fastest, slowest] = std::ranges::minmax(steps);
  const PhaseSeconds phases = profile.phase_seconds();
  Sheet sheet{{{"part"}, {"seconds", "", Unit::seconds}, {"share", "", Unit::share}, {"note"}}};
  sheet.rows.push_back({has_steps(profile) ? "mean step" : "run", mean, nullptr,
                        steps.size() > 1 ? fmt::format("{} to {} over {} steps", format_seconds(fastest),
                                                       format_seconds(slowest), steps.size())
                                         : ""});
  const auto add = [&](const char* name, double seconds, const char* note = "") {
    sheet.rows.push_back({name, seconds, ratio_cell(seconds, mean), note});
  };
  add("  forward", phases.forward);
  add("  backward", phases.backward);
  add("  optimizer", phases.optimizer);
  add("  other", phases.other,
      profile.on_gpu ? "the GPU is idle, or prepares data" : "between operations, and loading data");
  if (profile.peak_bytes) {
    sheet.rows.push_back(
        {"peak memory", format_bytes(*profile.peak_bytes), nullptr, "with what was allocated before recording"});
  }
  return {.sheet = std::move(sheet), .shown = Shown::terminal, .brief = {.headed = false}};
}

std::vector<Figure> phase_figures(const Profile& profile) {
  const Samples steps{profile.step_seconds};
  const PhaseSeconds phases = profile.phase_seconds();
  std::vector<Figure> figures = {
      {"Median step", format_seconds(steps.median()),
       steps.samples.size() > 1 ? "deviation " + format_seconds(steps.deviation()) : "of one step"},
      {"Forward", format_seconds(phases.forward), "of the mean step"},
      {"Backward", format_seconds(phases.backward), "of the mean step"},
      {"Optimizer", format_seconds(phases.optimizer), "of the mean step"}};
  if (profile.peak_bytes) figures.push_back({"Peak memory", format_bytes(*profile.peak_bytes)});
  return figures;
}

Section operations_section(const Profile& profile, std::string_view group_by, std::size_t top) {
  const std::vector<ProfiledOperation> rows = profile.operations(group_by);
  double whole = 0;
  for (const ProfiledOperation& row : rows) whole += profile.cost(row);
  Sheet sheet{{{"operation", "operation"},
               {"calls", "calls", Unit::count},
               {"self_seconds", "self time", Unit::seconds},
               {"total_seconds", profile.on_gpu ? "on host" : "total", Unit::seconds},
               {"device_seconds", "GPU time", Unit::seconds},
               {"allocated_bytes", "allocated", Unit::bytes, true},
               {"flops", "work", Unit::flops},
               {"flops_per_second", "rate", Unit::flop_rate},
               {"share", "", Unit::share},
               {"phase", "phase"}}};
  if (group_by != "name") sheet.columns.push_back({"group", std::string(group_by)});
  for (const ProfiledOperation& row : rows) {
    sheet.rows.push_back(
        {row.name, row.calls, row.self_seconds, row.total_seconds, profile.on_gpu ? Json(row.device_seconds) : Json(),
         profile.peak_bytes ? Json(row.allocated_bytes) : Json(), json_count(row.flops),
         row.flops > 0 ? Json(row.flops_per_second()) : Json(), ratio_cell(profile.cost(row), whole),
         row.phase.empty() ? "several" : row.phase, text_cell(row.shapes + row.module + row.function)});
  }
  const std::string cost = profile.on_gpu ? "device_seconds" : "self_seconds";
  Section section{.id = group_by == "name" ? "operations" : "groups",
                  .title = "Operations, added up over all that was recorded",
                  .sheet = std::move(sheet),
                  .brief = {.columns = {"operation", "phase", cost, "share", "total_seconds", "calls",
                                        "allocated_bytes", "flops_per_second"},
                            .rows = top,
                            .totals = {cost, "share"}},
                  .chart = group_by == "name" && !rows.empty() ? bar_chart(cost) : Json()};
  if (group_by != "name") section.brief.columns.emplace_back("group");
  if (rows.empty()) section.lead = {"No torch operation ran in the recorded steps."};
  return section;
}

Section modules_section(const Profile& profile, std::size_t top) {
  std::map<std::string, PhaseSeconds> modules;
  for (const ProfiledOperation& entry : profile.entries) {
    if (entry.module.empty()) continue;
    PhaseSeconds& seconds = modules[entry.module];
    (entry.phase == "backward" ? seconds.backward : seconds.forward) += profile.cost(entry);
  }
  Section section{.id = "module-time",
                  .title = "Modules, without their children",
                  .sheet = {{{"module", "module"},
                             {"seconds", "time", Unit::seconds},
                             {"forward_seconds", "forward", Unit::seconds},
                             {"backward_seconds", "backward", Unit::seconds}}},
                  .brief = {.columns = {"module", "forward_seconds", "backward_seconds"}, .rows = top},
                  .chart = modules.empty() ? Json() : bar_chart("seconds")};
  for (const auto& [name, seconds] : modules) {
    section.sheet.rows.push_back({name, seconds.forward + seconds.backward, seconds.forward, seconds.backward});
  }
  std::ranges::stable_sort(section.sheet.rows, std::greater(), [](const Json& row) { return row[1].get<double>(); });
  if (modules.empty()) section.lead = {"No operation ran inside an nn.Module or a dryfit::Scope."};
  return section;
}

}  // namespace

Document document_of(const Profile& profile, std::string_view group_by, std::int64_t top) {
  if (group_by.empty()) group_by = profile.group_by;
  const auto most = static_cast<std::size_t>(std::max<std::int64_t>(top, 0));
  const std::string steps = has_steps(profile) ? fmt::format("ran {} steps and recorded {}", profile.total_steps,
                                                             step_ranges(profile.recorded_steps))
                                               : "recorded one whole run";
  Document document{.title = profile.name, .subtitle = fmt::format("{}, on {}", steps, profile.machine)};
  std::vector<Section>& sections = document.sections;
  if (!profile.step_seconds.empty()) {
    document.figures = phase_figures(profile);
    sections.push_back(phases_section(profile));
  }
  document.csv = sections.emplace_back(operations_section(profile, "name", most)).sheet;
  if (group_by != "name") {
    sections.back().shown = Shown::page;
    sections.emplace_back(operations_section(profile, group_by, most)).title += fmt::format(", by {}", group_by);
  }
  if (profile.with_modules) {
    sections.emplace_back(modules_section(profile, most)).shown =
        group_by == "module" ? Shown::everywhere : Shown::page;
  }
  sections.insert(sections.end(), {files_section(profile.files), outside_section(profile.outside)});
  sections.push_back(list_section(profile.assumptions));
  Section& traces = sections.emplace_back(Section{.title = "Traces, for Perfetto or TensorBoard"});
  for (const std::string& trace : profile.traces) traces.items.push_back({.code = {"  " + trace}});
  return document;
}

std::string to_text(const Profile& profile, std::string_view group_by, std::int64_t top) {
  return to_text(document_of(profile, group_by, top));
}

}  // namespace dryfit
