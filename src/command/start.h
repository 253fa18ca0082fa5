#pragma once

#include <memory>
#include <string>
#include <vector>

#include "command/command.h"
#include "sandbox/processes.h"
#include "sandbox/sandbox.h"

namespace dryfit::launch {

/// The program that a command's words start, and its arguments. Throws UsageError if there is none.
std::vector<std::string> program_of(const Command& command);

struct Started {
  std::unique_ptr<ProcessTree> processes;
  Form form = Form::none;
};

/// Starts the program in the best form of the sandbox that this machine allows.
Started start(const std::vector<std::string>& program, const Command& command, const Scratch& scratch);

}  // namespace dryfit::launch
