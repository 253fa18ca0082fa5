#pragma once

#include "base/json.h"
#include "dryfit/summary.h"

// The data of an estimate's two memory charts. Their size is bounded, whatever the Recording's.
namespace dryfit {

/// Memory by category over the step that holds the peak, or over the whole run if no step does.
Json timeline_chart(const Estimate& estimate);

/// The modules, and under each its groups of like tensors, by what they hold at the peak.
/// The memory of each activity over a script's whole run. Null for a run of few steps.
Json course_chart(const Estimate& estimate);

Json tree_chart(const Estimate& estimate);

}  // namespace dryfit
