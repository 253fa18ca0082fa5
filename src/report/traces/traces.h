#pragma once

#include <string>

#include "dryfit/summary.h"

// A Recording in the forms that other tools open.
namespace dryfit {

/// Chrome's trace format: kernels by stream, steps, phases and modules, and counters of memory.
std::string to_perfetto(const Estimate& estimate);

/// What torch.cuda.memory._dump_snapshot would have written at the end of the run.
std::string to_snapshot(const Recording& recording);

}  // namespace dryfit
