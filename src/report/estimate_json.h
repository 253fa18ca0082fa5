#pragma once

#include "base/json.h"
#include "dryfit/summary.h"

namespace dryfit {

/// The object that `estimate --json` prints, for reports that embed it.
Json estimate_to_json(const Estimate& estimate);

}  // namespace dryfit
