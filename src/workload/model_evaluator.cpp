// The searches need no torch. This gives them a MODEL to run.

#include "dryfit/registry.h"
#include "search/searches.h"
#include "workload/run_trial.h"

namespace dryfit {
namespace {

class ModelEvaluator final : public Evaluator {
 public:
  explicit ModelEvaluator(const Workload& workload) : workload_(&workload) {}
  /// The model is found when it is first needed, so that a wrong option is reported before seconds of imports.
  explicit ModelEvaluator(std::string_view model) : model_(model) {}

  std::string title() override { return workload().name(); }

 private:
  Trial run(const Options& options) override { return run_trial(workload(), options, Detail::verdict); }

  const Workload& workload() {
    if (workload_ == nullptr && !found_) found_ = find_workload(model_);
    return found_ ? *found_ : *workload_;
  }

  const Workload* workload_ = nullptr;
  std::string_view model_;
  std::shared_ptr<const Workload> found_;
};

}  // namespace

Fit fit(const Workload& workload, const Options& options, FitGoal goal) {
  return fit(ModelEvaluator(workload), options, goal);
}

Fit fit(std::string_view model, const Options& options, FitGoal goal) {
  return fit(ModelEvaluator(model), options, goal);
}

std::vector<Fit> fit_on_every_gpu(const Workload& workload, const Options& options, FitGoal goal,
                                  const std::function<void(const Fit&)>& on_found) {
  return fit_on_every_gpu(ModelEvaluator(workload), options, goal, on_found);
}

Cheapest find_cheapest(const Workload& workload, const Options& options, const CheapestOptions& search) {
  return find_cheapest(ModelEvaluator(workload), options, search);
}

Cheapest find_cheapest(std::string_view model, const Options& options, const CheapestOptions& search) {
  return find_cheapest(ModelEvaluator(model), options, search);
}

}  // namespace dryfit
