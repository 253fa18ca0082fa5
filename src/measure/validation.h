#pragma once

#include "dryfit/study.h"

namespace dryfit {

/// Throws UsageError for what a measurement cannot honour.
void validate_measurement(const Options& options, const MeasureOptions& how);

}  // namespace dryfit
