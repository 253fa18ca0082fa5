#pragma once

#include <memory>
#include <string>
#include <vector>

#include "dryfit/study.h"
#include "workload/training_step.h"

namespace dryfit {

/// The case that leaves the model's own requires_grad as it is.
inline constexpr std::string_view kOwnCase = "own";

/// One built model, run under one case after another. That way interleaved cases share one set of weights.
class CaseRunner {
 public:
  CaseRunner(const Workload& workload, Options options, c10::Device device);

  /// Throws SkippedCase. The model's own requires_grad can be selected only before any other case.
  void select(const std::string& gradient_case, bool lean);
  /// Runs untimed steps, and returns the names of what was differentiated but got no gradient.
  std::vector<std::string> warm_up(std::int64_t steps);
  /// Seconds for forward, loss and backward.
  double time_step(const std::function<double()>& clock);
  Samples time_steps(const MeasureOptions& how);
  MeasuredMemory measure_memory();
  std::int64_t forward_peak_bytes();

  [[nodiscard]] Model& model() const { return *model_; }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] std::int64_t trainable_parameters() const;

 private:
  /// All but `saved_for_backward_bytes`.
  MeasuredMemory count_step();
  [[nodiscard]] std::vector<c10::Storage> resident_storages() const;
  [[nodiscard]] std::int64_t resident_bytes() const;
  [[nodiscard]] std::int64_t room_bytes() const;

  Options options_;
  c10::Device device_;
  std::unique_ptr<Model> model_;
  std::unique_ptr<TrainingStep> step_;
};

}  // namespace dryfit
