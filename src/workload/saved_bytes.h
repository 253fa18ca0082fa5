#pragma once

#include <cstdint>

#include "workload/training_step.h"

namespace dryfit {

/// What the graph keeps alive once the loss exists: each storage once, unrounded, without the model's own. It takes a
/// forward pass of its own, and works on any device.
std::int64_t saved_for_backward_bytes(TrainingStep& step, c10::Device device);

}  // namespace dryfit
