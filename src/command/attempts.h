#pragma once

#include <functional>
#include <string>

#include "command/command.h"
#include "dryfit/run.h"

// A script can fail because of something that dryfit made up or left out. It is then run again in another way.
namespace dryfit::command {

struct Attempt {
  RunResult result;
  Json suspects;  ///< As in Outcome. Null where the user interrupted it.
  std::string output;
};

/// Calls `run` with `command`, and with other settings for as long as a failure may be dryfit's doing. Returns the
/// attempt that succeeded, or else the one that got furthest. `say` is told why each further one is made.
Attempt run_attempts(Command command, const std::function<Attempt(const Command&)>& run,
                     const std::function<void(const std::string&)>& say);

}  // namespace dryfit::command
