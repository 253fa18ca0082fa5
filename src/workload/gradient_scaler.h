#pragma once

#include <vector>

#include "dryfit/workload.h"

namespace dryfit {

/// torch.amp.GradScaler with its default settings, which fp16 autocast needs against underflow.
class GradientScaler {
 public:
  explicit GradientScaler(c10::Device device);

  [[nodiscard]] at::Tensor scale(const at::Tensor& loss) const;
  /// Divides the gradients by the scale, and adjusts it. False if they overflowed, so that the update must be skipped.
  bool unscale(const std::vector<NamedTensor>& parameters);

 private:
  at::Tensor scale_;
  at::Tensor growth_tracker_;
};

}  // namespace dryfit
