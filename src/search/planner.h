#pragma once

#include <map>
#include <set>

#include "dryfit/fit.h"
#include "search/levers.h"

namespace dryfit {

/// Finds the sets of levers that make a run fit, and in which none could be spared.
class Planner {
 public:
  /// `given` is the run that does not fit.
  Planner(Evaluator& evaluator, const Trial& given) : evaluator_(evaluator), given_(given) {}

  /// Fastest first.
  std::vector<Plan> plans();
  /// One plan, from the cheapest levers that serve; it takes far fewer runs than all of them.
  std::optional<Plan> first_plan() { return first_plan_from({}); }
  /// One plan for each way of changing the training that leads to one, fastest first.
  std::vector<Plan> training_changes(bool has_other_plans);

  /// Why the search found no plan.
  [[nodiscard]] std::string obstacle() const;
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }

 private:
  /// Levers in the order of their lists, those that change the training first.
  using Levers = std::vector<const Lever*>;

  /// With all of each lever applied. Null if the model refuses one.
  const Trial* trial_with(const Levers& levers);
  const Trial* attempt(const Options& options);
  /// The sets with one more lever that might bring `levers` nearer to fitting.
  std::vector<Levers> extensions(const Levers& levers);
  [[nodiscard]] bool is_progress(const Levers& from, const Levers& to);
  std::optional<Levers> descend(const Levers& levers, std::set<Levers>& seen);
  std::optional<Plan> first_plan_from(const Levers& start);
  Levers without_spare_levers(Levers levers, std::size_t kept);
  Trial weaken(const Lever& lever, const Levers& levers, const Trial& strongest);
  std::optional<Plan> make_plan(const Levers& levers);

  Evaluator& evaluator_;
  const Trial& given_;
  std::map<Levers, const Trial*> trials_;
  std::set<const Lever*> refused_;
  std::vector<std::string> notes_;
};

/// A plan with a run's figures and no changes yet. Its time is scaled up to all of the step's micro-batches.
Plan plan_of(const Trial& trial);

}  // namespace dryfit
