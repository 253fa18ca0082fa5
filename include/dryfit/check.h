#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "dryfit/gpu.h"
#include "dryfit/options.h"
#include "dryfit/run.h"
#include "dryfit/summary.h"

// All of these need a real GPU, and throw UsageError where there is none.
namespace dryfit {

/// Runs a MODEL's steps on the real GPU and on a virtual one. The result's Recording has the `real_run`.
Estimate check(std::string_view model, const Options& options);

/// The same for a launch line, which runs in the sandbox both times and delivers no file. It runs exactly `steps`.
Estimate check_command(const std::vector<std::string>& command, const RunOptions& options);

/// The steps of a check that is given no number. The first three are not timed.
inline constexpr std::int64_t kCheckedSteps = 10;

/// One kind of work that `calibrate` timed.
struct CalibratedWork {
  std::string name;
  double real_seconds = 0;
  double seconds_before = 0;  ///< As predicted without the calibration,
  double seconds_after = 0;   ///< and with it.
  std::string parameter;      ///< The one that it set. Empty if no sensible value explains the time.
};

struct Calibration {
  Gpu gpu;
  std::vector<CalibratedWork> work;
};

/// Times a few minutes of kernels on the machine's own card.
Calibration calibrate();

std::string to_text(const Calibration& calibration);

}  // namespace dryfit
