#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dryfit/effects.h"
#include "dryfit/summary.h"
#include "dryfit/virtual_gpu.h"

namespace dryfit {

struct RunOptions {
  VirtualGpuOptions device;
  /// The script is stopped when an optimizer step beyond these would begin. No value: it runs to its end.
  std::optional<std::int64_t> steps = 3;
  /// Goes on for more steps while an optimizer has not had two turns, as a GAN's generator may not.
  bool waits_for_every_optimizer = true;
  bool as_torchrun = false;  ///< Gives the script torchrun's environment even where the job has one rank.
  Network network = Network::reads;
  /// The budget for looking beyond the first steps: at the largest batch, validation, later epochs and growth. It
  /// applies only while `steps` and `waits_for_every_optimizer` have their defaults. 0 switches it off.
  double look_ahead_seconds = 30;
  bool compile = true;  ///< False runs code under torch.compile eagerly.

  /// Takes a number or "all", as --steps does.
  void set_steps(std::string_view text);
};

struct RunResult {
  int status = 0;  ///< The command's exit status; 0 if it was stopped.
  Estimate estimate;
};

/// Runs a launch line, unmodified, with each of its Python processes on a virtual GPU. `command` is a script, "-m" and
/// a module, a notebook or a program, then its arguments. The estimate is that of the process that needed the most.
/// It holds the other ranks of its job, if any were run, as its `members`.
RunResult run(const std::vector<std::string>& command, const RunOptions& options = {});

}  // namespace dryfit
