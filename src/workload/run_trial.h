#pragma once

#include "dryfit/workload.h"
#include "search/evaluator.h"

namespace dryfit {

/// A search needs only the `verdict`: it does not count the saved bytes, and ends a run that has failed after two
/// steps.
enum class Detail : std::uint8_t { verdict, full };

Trial run_trial(const Workload& workload, const Options& options, Detail detail);

}  // namespace dryfit
