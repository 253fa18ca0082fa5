#pragma once

#include <torch/csrc/autograd/function_hook.h>

#include "dryfit/recording.h"
#include "workload/optimizer.h"

namespace dryfit {

/// While one lives, backward updates each parameter as soon as its gradient is complete, and frees that gradient.
class StepInBackward {
 public:
  StepInBackward(Optimizer& optimizer, const std::function<void(Phase)>& entering);
  StepInBackward(const StepInBackward&) = delete;
  StepInBackward& operator=(const StepInBackward&) = delete;
  ~StepInBackward();

 private:
  Optimizer& optimizer_;
  std::vector<std::unique_ptr<torch::autograd::PostAccumulateGradHook>> former_hooks_;
};

}  // namespace dryfit
