#pragma once

#include <filesystem>
#include <string>

#include "measure/profile/recorded_cycle.h"

namespace dryfit::profiling {

/// Writes a gzipped trace under a new name of the form that TensorBoard looks for, and returns its path.
std::string write_trace(RecordedCycle& cycle, const std::filesystem::path& folder, std::string name);

}  // namespace dryfit::profiling
