#include "search/planner.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <ranges>

#include "base/text.h"
#include "core/analysis/analysis.h"
#include "dryfit/units.h"
#include "search/plan_code.h"
#include "search/size_search.h"

namespace dryfit {
namespace {

bool changes_training(const Lever* lever) {
  return std::ranges::any_of(training_levers(), [&](const Lever& other) { return &other == lever; });
}

std::vector<const Lever*> with_lever(std::vector<const Lever*> levers, const Lever* lever) {
  levers.push_back(lever);
  std::ranges::sort(levers, {}, [](const Lever* each) { return std::pair(!changes_training(each), each); });
  return levers;
}

bool holds_all(const std::vector<const Lever*>& levers, const std::vector<const Lever*>& some) {
  return std::ranges::all_of(some, [&](const Lever* lever) { return std::ranges::count(levers, lever) > 0; });
}

void rank(std::vector<Plan>& plans) {
  std::ranges::stable_sort(plans, {}, [](const Plan& plan) { return plan.step_seconds.value_or(0); });
}

std::string largest_parts(const CategoryBytes& bytes, std::vector<Category> categories) {
  std::ranges::stable_sort(categories, std::greater(), [&](Category category) { return bytes[category]; });
  std::vector<std::string> parts;
  for (const Category category : categories) {
    if (bytes[category] == 0 || bytes[category] < bytes[categories[0]] / 20) break;
    parts.push_back(fmt::format("{} {}", to_string(category), format_bytes(bytes[category])));
  }
  return join(parts, ", ");
}

}  // namespace

Plan plan_of(const Trial& trial) {
  const double micro_batch_scale =
      static_cast<double>(trial.options.accumulate) / static_cast<double>(trial.micro_batches);
  Plan plan{.options = trial.options, .estimate = trial.estimate};
  const std::optional<StepTime>& time = trial.estimate.time;
  if (!time) return plan;
  // The update is paid for once, however many micro-batches precede it.
  const double passes = time->step_seconds - time->phases.at(static_cast<std::size_t>(Phase::optimizer)).seconds;
  const double seconds = time->step_seconds + (passes * (micro_batch_scale - 1));
  const auto scaled = [&](const std::optional<double>& rate) {
    return rate ? std::optional(*rate * micro_batch_scale * (time->step_seconds / seconds)) : std::nullopt;
  };
  plan.step_seconds = seconds;
  plan.samples_per_second = scaled(time->samples_per_second);
  plan.tokens_per_second = scaled(time->tokens_per_second);
  return plan;
}

const Trial* Planner::attempt(const Options& options) {
  evaluator_.carry_over_failure(options, kMicroBatchesInSearch, given_);
  return evaluator_.attempt(options, kMicroBatchesInSearch);
}

const Trial* Planner::trial_with(const Levers& levers) {
  if (levers.empty()) return &given_;
  Options options = given_.options;
  for (const Lever* lever : levers) lever->apply(options, given_);
  return trials_[levers] = attempt(options);
}

std::vector<Planner::Levers> Planner::extensions(const Levers& levers) {
  const Trial& trial = *trial_with(levers);
  std::vector<Levers> sets;
  if (resident_bytes(trial) > trial.limit_bytes() || std::ranges::any_of(levers, &Lever::stands_alone)) return sets;
  for (const Lever& lever : memory_levers()) {
    if (holds_all(levers, {&lever}) || (lever.stands_alone && !levers.empty()) || !lever.may_help(trial)) continue;
    sets.push_back(with_lever(levers, &lever));
  }
  return sets;
}

bool Planner::is_progress(const Levers& from, const Levers& to) {
  const Lever* added = *std::ranges::mismatch(from, to).in2;
  if (refused_.contains(added)) return false;
  const Trial& before = *trial_with(from);
  const Trial* after = trial_with(to);
  if (after == nullptr) {
    refused_.insert(added);
    notes_.push_back(fmt::format("No plan uses {}: {}", added->kind, evaluator_.refusal()));
    return false;
  }
  return after->fits() || changes_training(added) ||
         after->tensor_bytes() < before.tensor_bytes() - (before.limit_bytes() / 1000) ||
         (after->tensor_bytes() <= after->limit_bytes() &&
          after->estimate.memory.needed_bytes < before.estimate.memory.needed_bytes);
}

// Breadth first, so that a set is never tried if a part of it is already a plan.
std::vector<Plan> Planner::plans() {
  std::vector<Levers> found;
  std::set<Levers> seen;
  for (std::deque<Levers> open = {{}}; !open.empty(); open.pop_front()) {
    for (const Levers& levers : extensions(open.front())) {
      const auto is_within = [&](const Levers& plan) { return holds_all(levers, plan); };
      if (seen.contains(levers) || std::ranges::any_of(found, is_within) || !is_progress(open.front(), levers))
        continue;
      seen.insert(levers);
      if (!trial_with(levers)->fits()) {
        open.push_back(levers);
      } else if (Levers needed = without_spare_levers(levers, 0); std::ranges::count(found, needed) == 0) {
        found.push_back(std::move(needed));
      }
    }
  }
  std::vector<Plan> plans;
  for (const Levers& levers : found) {
    if (std::optional<Plan> plan = make_plan(levers)) plans.push_back(std::move(*plan));
  }
  rank(plans);
  return plans;
}

std::optional<Planner::Levers> Planner::descend(const Levers& levers, std::set<Levers>& seen) {
  if (trial_with(levers)->fits()) return levers;
  for (const Levers& next : extensions(levers)) {
    if (seen.contains(next) || !is_progress(levers, next)) continue;
    seen.insert(next);
    if (std::optional<Levers> found = descend(next, seen)) return found;
  }
  return std::nullopt;
}

std::optional<Plan> Planner::first_plan_from(const Levers& start) {
  std::set<Levers> seen;
  const std::optional<Levers> found = descend(start, seen);
  return found ? make_plan(without_spare_levers(*found, start.size())) : std::nullopt;
}

std::vector<Plan> Planner::training_changes(bool has_other_plans) {
  std::vector<Plan> plans;
  Levers tried;
  for (const Lever& lever : training_levers()) {
    if (!lever.may_help(given_) || !is_progress({}, {&lever})) continue;
    if (lever.is_drastic && has_other_plans && !trial_with({&lever})->fits()) continue;
    tried.push_back(&lever);
    if (std::optional<Plan> plan = first_plan_from({&lever})) plans.push_back(std::move(*plan));
  }
  // Where no one change is enough, half the bytes for each weight and another change may be.
  const auto halving = std::ranges::find(tried, "half-precision", &Lever::kind);
  if (plans.empty() && halving != tried.end()) {
    for (const Lever* other : std::span(std::next(halving), tried.end())) {
      if (!is_progress({*halving}, {*halving, other})) continue;
      if (std::optional<Plan> plan = first_plan_from({*halving, other})) plans.push_back(std::move(*plan));
    }
  }
  rank(plans);
  return plans;
}

// A lever that was added early can be made needless by a later one.
Planner::Levers Planner::without_spare_levers(Levers levers, std::size_t kept) {
  for (std::size_t index = levers.size(); index-- > kept;) {
    Levers fewer = levers;
    fewer.erase(fewer.begin() + static_cast<std::ptrdiff_t>(index));
    if (const Trial* trial = trial_with(fewer); trial != nullptr && trial->fits()) levers = std::move(fewer);
  }
  return levers;
}

// Positions count from the strongest setting, so that memory grows with them. One past the last is no lever at all.
Trial Planner::weaken(const Lever& lever, const Levers& levers, const Trial& strongest) {
  const std::vector<std::int64_t> settings = lever.settings(given_, strongest);
  const auto probe = [&](std::int64_t position) {
    Options weaker = strongest.options;
    lever.set(weaker, given_, settings.at(position));
    return attempt(weaker);
  };
  SizeSearch search(probe, 0, std::ssize(settings));
  Levers others = levers;
  std::erase(others, &lever);
  const Trial* without = trial_with(others);
  search.add(std::ssize(settings), without != nullptr && !without->fits() ? without : nullptr);
  search.add(0, &strongest);
  return *search.trial_at(search.finish());
}

std::optional<Plan> Planner::make_plan(const Levers& levers) {
  Trial trial = *trial_with(levers);
  for (const Lever* lever : levers | std::views::reverse) {  // The dearest is weakened first.
    if (lever->settings != nullptr) trial = weaken(*lever, levers, trial);
  }
  if (trial.options.accumulate > kMicroBatchesInSearch) trial = evaluator_.evaluate(trial.options, kMicroBatchesInPlan);
  if (!trial.fits()) {
    // The layout drifted over the longer run. Expandable segments do not drift.
    const Lever* expandable = &*std::ranges::find(memory_levers(), "expandable-segments", &Lever::kind);
    if (!holds_all(levers, {expandable}) && expandable->may_help(trial)) {
      const Levers more = with_lever(levers, expandable);
      if (const Trial* steadier = trial_with(more); steadier != nullptr && steadier->fits()) return make_plan(more);
    }
  }
  if (!trial.fits()) return std::nullopt;
  Plan plan = plan_of(trial);
  for (const Lever* lever : levers) {
    plan.kinds.emplace_back(lever->kind);
    plan.changes.push_back(lever->describe(trial));
  }
  add_instructions(plan, given_, trial);
  if (trial.options.accumulate > kMicroBatchesInPlan) {
    plan.notes.push_back(
        fmt::format("It was run with {} micro-batches a step, and its time is scaled up.", kMicroBatchesInPlan));
  }
  try {
    validate(plan.options);
  } catch (const UsageError& refusal) {
    plan.notes.push_back(fmt::format("estimate cannot repeat it: {}", refusal.what()));
  }
  return plan;
}

std::string Planner::obstacle() const {
  const CategoryBytes& given = given_.estimate.memory.at_peak_bytes;
  if (resident_bytes(given_) > given_.limit_bytes()) {
    return fmt::format("What stays in memory throughout is too large: {} of {}, the CUDA context included ({}).",
                       format_bytes(resident_bytes(given_)), format_bytes(given_.limit_bytes()),
                       largest_parts(given, {Category::parameters, Category::optimizer, Category::buffers}));
  }
  const Trial* least = &given_;
  std::vector<std::string> changes;
  for (const auto& [levers, trial] : trials_) {
    if (trial == nullptr || changes_training(levers[0]) ||
        trial->estimate.memory.needed_bytes >= least->estimate.memory.needed_bytes)
      continue;
    least = trial;
    changes.clear();
    for (const Lever* lever : levers) changes.push_back(lever->describe(*trial));
  }
  const MemorySummary& memory = least->estimate.memory;
  return fmt::format("The least it can need{} is {} of {}. At that peak: {}.",
                     changes.empty() ? "" : " (" + join(changes, "; ") + ")", format_bytes(memory.needed_bytes),
                     format_bytes(least->limit_bytes()),
                     largest_parts(memory.at_peak_bytes, {kCategories.begin(), kCategories.end()}));
}

}  // namespace dryfit
