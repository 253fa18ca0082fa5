#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "dryfit/profile.h"
#include "dryfit/study.h"
#include "dryfit/units.h"
#include "report/table.h"

namespace dryfit {
namespace {

/// "3-5, 7-9"
std::string step_ranges(const std::vector<std::int64_t>& steps) {
  std::vector<std::string> ranges;
  for (std::size_t first = 0, last = 0; first < steps.size(); first = ++last) {
    while (last + 1 < steps.size() && steps[last + 1] == steps[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(steps[first]) : fmt::format("{}-{}", steps[first], steps[last]));
  }
  return join(ranges, ", ");
}

std::string profile_heading(const Profile& profile) {
  const std::string steps = profile.schedule ? fmt::format("ran {} steps and recorded {}", profile.total_steps,
                                                           step_ranges(profile.recorded_steps))
                                             : "recorded one whole run";
  return wrap("", fmt::format("{}: {}, on {}", profile.name, steps, profile.machine));
}

std::string profile_phases(const Profile& profile) {
  const auto& steps = profile.step_seconds;
  const double mean = Samples{steps}.mean();
  const auto [fastest, slowest] = std::ranges::minmax(steps);
  const PhaseSeconds phases = profile.phase_seconds();
  Table table("lrrl");
  table.add({profile.schedule ? "mean step" : "run", format_seconds(mean), "",
             steps.size() > 1
                 ? fmt::format("{} to {} over {} steps", format_seconds(fastest), format_seconds(slowest), steps.size())
                 : ""});
  const auto add = [&](const char* name, double seconds, const char* note = "") {
    table.add({name, format_seconds(seconds), percent(seconds, mean), note});
  };
  add("  forward", phases.forward);
  add("  backward", phases.backward);
  add("  optimizer", phases.optimizer);
  add("  other", phases.other,
      profile.on_gpu ? "the GPU is idle, or prepares data" : "between operations, and loading data");
  if (profile.peak_bytes) {
    table.add({"peak memory", format_bytes(*profile.peak_bytes), "", "with what was allocated before recording"});
  }
  return table.text("  ");
}

std::string profile_operations(const Profile& profile, std::string_view group_by, std::size_t top) {
  const std::vector<ProfiledOperation> rows = profile.operations(group_by);
  if (rows.empty()) return "No torch operation ran in the recorded steps.\n";
  double whole = 0;
  for (const ProfiledOperation& row : rows) whole += profile.cost(row);
  Table table("llrrrrrrl");
  table.add({"operation", "phase", profile.on_gpu ? "GPU time" : "self time", "", profile.on_gpu ? "on host" : "total",
             "calls", profile.peak_bytes ? "allocated" : "", profile.record_shapes ? "rate" : "",
             group_by == "name" || group_by == "phase" ? "" : std::string(group_by)});
  double rest = 0;
  for (std::size_t index = 0; index < rows.size(); ++index) {
    const ProfiledOperation& row = rows[index];
    if (index >= top) {
      rest += profile.cost(row);
      continue;
    }
    table.add({shorten(row.name, 44), row.phase.empty() ? "several" : row.phase, format_seconds(profile.cost(row)),
               percent(profile.cost(row), whole), format_seconds(row.total_seconds), format_count(row.calls),
               row.allocated_bytes > 0 ? format_bytes(row.allocated_bytes) : "",
               row.flops > 0 ? format_flops(row.flops_per_second()) + "/s" : "",
               shorten(row.shapes + row.module + row.function, 70)});
  }
  if (rows.size() > top)
    table.add({fmt::format("{} more", rows.size() - top), "", format_seconds(rest), percent(rest, whole)});
  return "Operations, added up over all that was recorded\n" + table.text("  ");
}

std::string profile_modules(const Profile& profile, std::size_t top) {
  std::map<std::string, PhaseSeconds> modules;
  for (const ProfiledOperation& entry : profile.entries) {
    if (entry.module.empty()) continue;
    PhaseSeconds& seconds = modules[entry.module];
    (entry.phase == "backward" ? seconds.backward : seconds.forward) += profile.cost(entry);
  }
  if (modules.empty()) return "\nNo operation ran inside an nn.Module or a dryfit::Scope.\n";
  std::vector<std::pair<std::string, PhaseSeconds>> rows(modules.begin(), modules.end());
  std::ranges::stable_sort(rows, std::greater{},
                           [](const auto& row) { return row.second.forward + row.second.backward; });
  rows.resize(std::min(rows.size(), top));
  Table table("lrr");
  table.add({"module", "forward", "backward"});
  for (const auto& [name, seconds] : rows) {
    table.add({shorten(name, 70), format_seconds(seconds.forward), format_seconds(seconds.backward)});
  }
  return "\nModules, without their children\n" + table.text("  ");
}

}  // namespace

std::string to_text(const Profile& profile, std::string_view group_by, std::int64_t top) {
  if (group_by.empty()) group_by = profile.group_by;
  const auto most = static_cast<std::size_t>(std::max<std::int64_t>(top, 0));
  std::string text =
      profile_heading(profile) + "\n" + profile_phases(profile) + "\n" + profile_operations(profile, group_by, most);
  if (group_by == "module") text += profile_modules(profile, most);
  text += assumptions_text(profile.assumptions);
  if (!profile.traces.empty()) text += "\nTraces, for Perfetto or TensorBoard\n";
  for (const std::string& trace : profile.traces) text += "  " + printable(trace) + "\n";
  return text;
}

}  // namespace dryfit
