#pragma once

#include <functional>
#include <vector>

#include "core/options/choices.h"
#include "dryfit/workload.h"
#include "workload/library_optimizer.h"

namespace dryfit {

/// torch.optim's optimizers with their default settings, issuing the same ATen calls. torch::optim has no foreach or
/// fused form, and those decide an update's memory and time. The other optimizers are left to a LibraryOptimizer.
class Optimizer {
 public:
  /// A parameter and what the optimizer keeps for it.
  struct Slot {
    NamedTensor parameter;
    at::Tensor first;   ///< Momentum, or Adam's mean.
    at::Tensor second;  ///< The squared gradients.
    at::Tensor step;    ///< On the device, for the fused form only.
    std::int64_t updates = 0;
  };

  Optimizer(const OptimizerChoice& choice, const std::vector<NamedTensor>& parameters);
  Optimizer(const Options& options, const Model& model, const std::vector<NamedTensor>& parameters);

  /// Updates the parameters that have a gradient.
  void update();
  /// The same for one slot.
  void update(std::size_t slot);

  [[nodiscard]] std::vector<at::Tensor> state_of(const Slot& slot) const;
  [[nodiscard]] const std::vector<Slot>& slots() const { return slots_; }
  [[nodiscard]] bool is_fused() const { return choice_.form == OptimizerChoice::Form::fused; }

 private:
  void make_state(Slot& slot) const;
  void update_sparse(Slot& slot) const;
  void update(std::size_t begin, std::size_t end);

  OptimizerChoice choice_;
  std::vector<Slot> slots_;
  std::unique_ptr<LibraryOptimizer> library_;
};

}  // namespace dryfit
