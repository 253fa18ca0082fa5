#pragma once

#include <functional>
#include <string>
#include <vector>

#include "dryfit/fit.h"
#include "dryfit/run.h"

namespace dryfit {

/// The largest value of "{batch}" or "{seq}" in a launch line that fits. `progress` gets a line for each run. None of
/// the command's files is delivered.
Fit fit_script(const std::vector<std::string>& command, const RunOptions& options,
               const std::function<void(const std::string&)>& progress);

}  // namespace dryfit
