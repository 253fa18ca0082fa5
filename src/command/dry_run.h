#pragma once

#include "command/attempts.h"
#include "command/command.h"
#include "dryfit/run.h"

// The parts of `run` that a search over a command uses too.
namespace dryfit::command {

/// Checks the options, and gives the command that runs `words` with them.
Command dry_run_of(const std::vector<std::string>& words, const RunOptions& options);

Attempt conclude(const std::vector<std::string>& words, const RunOptions& options, Outcome outcome);

}  // namespace dryfit::command
