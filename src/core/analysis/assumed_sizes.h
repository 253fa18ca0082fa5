#pragma once

#include <vector>

#include "dryfit/summary.h"

namespace dryfit {

/// Says whether the peak rests on an assumed size, and adds to `assumptions` the sizes that a real run could make
/// larger. Those warn only if the memory to spare would not cover them.
void weigh_assumed_sizes(Estimate& estimate, const Recording& recording, std::vector<Assumption>& assumptions);

}  // namespace dryfit
