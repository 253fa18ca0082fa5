#pragma once

#include "command/command.h"

// The parts of `run` that a search over a command uses too.
namespace dryfit::launch {

/// Checks the options, and gives the command that runs `words` with them.
Command dry_run_of(const std::vector<std::string>& words, const RunOptions& options);

/// `folder` holds what the command's processes have left.
RunResult conclude(const std::vector<std::string>& words, const RunOptions& options, const Outcome& outcome,
                   const std::filesystem::path& folder);

}  // namespace dryfit::launch
