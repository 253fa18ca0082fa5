#pragma once

#include <string>
#include <vector>

#include "dryfit/workload.h"

namespace dryfit {

bool is_norm(const ModelPart& part);
inline bool can_have_gradient(const at::Tensor& tensor) { return tensor.is_floating_point() || tensor.is_complex(); }

/// Applies `gradient_case` and `freeze`. Throws SkippedCase if they leave nothing to differentiate.
void apply_case(Model& model, const Options& options);
void put_norms_in_eval(Model& model);

/// The model's own assumptions, and those of its gradient case.
std::vector<std::string> assumptions_of(const Model& model, const Options& options);

}  // namespace dryfit
