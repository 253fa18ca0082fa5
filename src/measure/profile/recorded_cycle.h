#pragma once

#include <torch/csrc/autograd/profiler_kineto.h>

#include <memory>
#include <string>

namespace dryfit {

/// All that Kineto recorded in one cycle of a profile.
struct RecordedCycle {
  std::unique_ptr<torch::autograd::profiler::ProfilerResult> result;
  std::string chrome_trace;  ///< Kept once it has been asked for, because Kineto writes a trace only once.
};

}  // namespace dryfit
