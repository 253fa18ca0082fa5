#include "dryfit/profile.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "base/text.h"
#include "dryfit/error.h"
#include "dryfit/units.h"

namespace dryfit {
namespace {

using ProfiledField = std::string ProfiledOperation::*;

ProfiledField grouping_field(std::string_view group_by) {
  if (group_by == "name") return &ProfiledOperation::name;
  if (group_by == "phase") return &ProfiledOperation::phase;
  if (group_by == "shape") return &ProfiledOperation::shapes;
  if (group_by == "module") return &ProfiledOperation::module;
  if (group_by == "stack") return &ProfiledOperation::function;
  const std::vector<std::string> names = {"name", "phase", "shape", "module", "stack"};
  throw UsageError(fmt::format("Cannot group by '{}'. {}The groupings are {}.", printable(group_by),
                               did_you_mean(group_by, names), join(names, ", ")));
}

}  // namespace

Schedule::Action Schedule::action(std::int64_t step) const {
  if (step < wait) return Action::wait;
  if (step >= total_steps()) return Action::done;
  return (step - wait) % (warmup + active) < warmup ? Action::warm_up : Action::record;
}

bool Schedule::ends_cycle(std::int64_t step) const {
  return action(step) == Action::record && (step + 1 - wait) % (warmup + active) == 0;
}

void validate(const Schedule& schedule) {
  constexpr std::int64_t kMost = 1'000'000'000;
  const auto check = [&](std::string_view name, std::int64_t count, std::int64_t least) {
    if (count >= least && count <= kMost) return;
    throw UsageError(
        fmt::format("The schedule's {} must be from {} to {}, but is {}.", name, least, format_count(kMost), count));
  };
  check("wait", schedule.wait, 0);
  check("warmup", schedule.warmup, 0);
  check("active", schedule.active, 1);
  check("repeat", schedule.repeat, 1);
}

void validate_grouping(std::string_view group_by) { grouping_field(group_by); }

double ProfiledOperation::flops_per_second() const {
  const double seconds = device_seconds > 0 ? device_seconds : total_seconds;
  return seconds > 0 ? flops / seconds : 0;
}

std::vector<ProfiledOperation> Profile::operations(std::string_view group_by) const {
  const ProfiledField field = grouping_field(group_by);
  const auto require = [&](std::string_view grouping, bool recorded, std::string_view setting) {
    if (group_by != grouping || recorded) return;
    throw UsageError(fmt::format("Grouping by {} needs a profile taken with {} on.", grouping, setting));
  };
  require("shape", record_shapes, "record_shapes");
  require("module", with_modules, "with_modules");
  require("stack", with_stack, "with_stack");
  std::map<std::pair<std::string, std::string>, ProfiledOperation> groups;
  for (const ProfiledOperation& entry : entries) {
    ProfiledOperation& group =
        groups.try_emplace({entry.name, entry.*field}, ProfiledOperation{entry.name, entry.phase}).first->second;
    group.*field = entry.*field;
    if (group.phase != entry.phase) group.phase.clear();
    group.calls += entry.calls;
    group.self_seconds += entry.self_seconds;
    group.total_seconds += entry.total_seconds;
    group.device_seconds += entry.device_seconds;
    group.allocated_bytes += entry.allocated_bytes;
    group.freed_bytes += entry.freed_bytes;
    group.flops += entry.flops;
  }
  std::vector<ProfiledOperation> rows;
  rows.reserve(groups.size());
  for (auto& [key, group] : groups) rows.push_back(std::move(group));
  std::ranges::stable_sort(rows, std::greater{},
                           [this](const ProfiledOperation& row) { return std::pair(cost(row), row.self_seconds); });
  return rows;
}

PhaseSeconds Profile::phase_seconds() const {
  PhaseSeconds mean;
  if (step_seconds.empty()) return mean;
  const auto steps = static_cast<double>(step_seconds.size());
  for (const ProfiledOperation& entry : entries) {
    if (entry.phase == "forward") mean.forward += cost(entry) / steps;
    if (entry.phase == "backward") mean.backward += cost(entry) / steps;
    if (entry.phase == "optimizer") mean.optimizer += cost(entry) / steps;
  }
  const double whole = std::reduce(step_seconds.begin(), step_seconds.end()) / steps;
  mean.other = std::max(0.0, whole - mean.forward - mean.backward - mean.optimizer);
  return mean;
}

}  // namespace dryfit
