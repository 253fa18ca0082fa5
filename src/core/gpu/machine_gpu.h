#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "dryfit/check.h"

namespace dryfit {

/// The first card that the driver offers, without any calibration.
Gpu installed_gpu();

/// Where `calibrate` writes by default, and `machine_gpu` looks.
std::filesystem::path calibration_file(const Gpu& installed);

/// Work that ran on the real card, and between two CUDA events of a Recording.
struct TimedWork {
  std::string name;
  std::vector<std::string> parameters;  ///< The first that can explain its time is set.
  double seconds = 0;
};

/// The Recording's last pairs of events are those of `work`.
Calibration solve_calibration(const Recording& recording, const std::vector<TimedWork>& work);

}  // namespace dryfit
