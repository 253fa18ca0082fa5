#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "dryfit/recording.h"
#include "dryfit/run.h"
#include "sandbox/scratch.h"

// Runs a user's own launch line in a sandbox, with a module of ours in each of its Python processes. It knows nothing
// of the virtual GPU.
namespace dryfit::launch {

struct Python {
  std::filesystem::path interpreter;
  std::filesystem::path package;  ///< The folder of the dryfit package.
  std::string torch_version;
};

/// Names the Python that runs scripts. Without one no command can run.
void set_python(Python given);
const Python& python();

struct Command {
  std::vector<std::string> words;  ///< A script, "-m" and a module, a notebook or a program; then its arguments.
  Files files = Files::safe;
  std::string module;    ///< Each Python process calls its `start(process)` first. See dryfit/_hooks/process.py.
  std::string settings;  ///< A JSON object, which becomes `process.settings`.
  /// Called once the command has ended, with the folder in which its processes left their results.
  std::function<void(const std::filesystem::path&)> read_results;
};

struct Outcome {
  int status = 0;            ///< As a shell gives it: 128 and the signal's number, if one ended the command.
  bool interrupted = false;  ///< This process got SIGINT, SIGTERM or SIGHUP, and passed it on.
  FileOutcome files;
  std::vector<Assumption> notes;  ///< What the processes gave to `process.assume` and `process.warn`.
};

/// No process of the command outlives this call.
Outcome execute(const Command& command);

}  // namespace dryfit::launch
