#include "workload/gradient_scaler.h"

#include <ATen/ATen.h>

#include "dryfit/virtual_gpu.h"

namespace dryfit {

GradientScaler::GradientScaler(c10::Device device)
    : scale_(at::full({}, 65536, at::device(device).dtype(at::kFloat))),
      growth_tracker_(at::zeros({}, at::device(device).dtype(at::kInt))) {}

at::Tensor GradientScaler::scale(const at::Tensor& loss) const { return loss * scale_; }

bool GradientScaler::unscale(const std::vector<NamedTensor>& parameters) {
  const at::NoGradGuard no_gradients;
  std::vector<at::Tensor> gradients;
  for (const auto& [name, parameter] : parameters) {
    if (!parameter.grad().defined()) continue;
    gradients.push_back(parameter.grad().is_sparse() ? parameter.grad()._values() : local_part(parameter.grad()));
  }
  at::Tensor overflowed = at::zeros_like(scale_);
  at::_amp_foreach_non_finite_check_and_unscale_(gradients, overflowed, scale_.reciprocal());
  const bool finite = overflowed.item<float>() == 0;
  at::_amp_update_scale_(scale_, growth_tracker_, overflowed, /*scale_growth_factor=*/2, /*scale_backoff_factor=*/0.5,
                         /*growth_interval=*/2000);
  return finite;
}

}  // namespace dryfit
