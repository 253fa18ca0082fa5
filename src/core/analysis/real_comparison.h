#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dryfit/summary.h"

namespace dryfit {

struct ComparedFigure {
  std::string name;
  std::optional<double> real;
  std::optional<double> predicted;
};

/// A prediction beside its Recording's `real_run`.
struct RealComparison {
  std::vector<ComparedFigure> memory;  ///< Named by their JSON keys.
  ComparedFigure step_seconds;         ///< The real one is a median.
  /// Their kernels' seconds in a step, the largest difference first. Those that only one side names come last,
  /// together.
  std::vector<ComparedFigure> operations;
};

RealComparison compare_with_real_run(const Estimate& estimate, const RealRun& real);

}  // namespace dryfit
