#pragma once

#include "dryfit/fit.h"
#include "search/evaluator.h"

namespace dryfit {

/// Finds a number of GPUs that holds the job while one fewer does not. Returns the run at that number, or the last one
/// tried if none does. `likely_count` is the answer on a card that is no larger, if one is known.
Trial find_fewest_gpus(Fit& fit, Evaluator& evaluator, Options options, std::int64_t likely_count);

/// The plan that shards `given`, a run on one GPU, over the smallest power of two of them that holds it.
std::optional<Plan> sharding_plan(Evaluator& evaluator, const Trial& given);

}  // namespace dryfit
