#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "dryfit/profile.h"
#include "dryfit/run.h"

namespace dryfit {

struct TimeCommandOptions {
  Schedule schedule;                             ///< It needs a warm-up step.
  std::optional<std::filesystem::path> log_dir;  ///< Gets one gzipped trace for each cycle of each process.
  bool record_shapes = true;
  bool profile_memory = true;
  bool with_stack = false;
  bool with_modules = false;
  Network network = Network::reads;
};

/// Profiles an unmodified launch line on the real device, and stops it when the schedule ends. The command, its steps
/// and its sandbox are as for `run`. Where several processes train, the profile is that of the slowest.
Profile time_command(const std::vector<std::string>& command, const TimeCommandOptions& options = {});

}  // namespace dryfit
