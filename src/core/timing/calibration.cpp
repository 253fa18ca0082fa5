#include <cmath>
#include <utility>

#include "core/gpu/machine_gpu.h"
#include "core/timing/constants.h"

namespace dryfit {
namespace {

constexpr double kFarthestFactor = 8;  // From the built-in value. Beyond it, the timing itself is in doubt.
constexpr int kRounds = 3;             // Each kind of work depends a little on the others' parameters.

class CalibrationSolver {
 public:
  CalibrationSolver(const Recording& recording, const std::vector<TimedWork>& work)
      : recording_(recording), work_(work) {}

  [[nodiscard]] double seconds(std::size_t index, const TimeParameters& parameters) const {
    const std::vector<double> marks = mark_seconds(recording_, parameters);
    const std::size_t start = marks.size() - (2 * (work_.size() - index));
    return marks.at(start + 1) - marks.at(start);
  }

  /// The value that gives this work its real time, if there is one.
  [[nodiscard]] std::optional<double> solve(std::size_t index, const std::string& name,
                                            TimeParameters parameters) const {
    constexpr int kHalvings = 14;
    constexpr double kLeastEffect = 1.05;
    const auto time_at = [&](double value) {
      parameters[name] = value;
      return seconds(index, parameters) / work_[index].seconds;
    };
    double fast = built_in_time_parameter(name) / kFarthestFactor;
    double slow = built_in_time_parameter(name) * kFarthestFactor;
    if (time_at(fast) > time_at(slow)) std::swap(fast, slow);
    if (!(time_at(fast) <= 1 && time_at(slow) >= 1 && time_at(slow) > kLeastEffect * time_at(fast)))
      return std::nullopt;
    for (int halving = 0; halving < kHalvings; ++halving) {
      const double middle = std::sqrt(fast * slow);
      (time_at(middle) < 1 ? fast : slow) = middle;
    }
    return fast;
  }

 private:
  const Recording& recording_;
  const std::vector<TimedWork>& work_;
};

}  // namespace

Calibration solve_calibration(const Recording& recording, const std::vector<TimedWork>& work) {
  const CalibrationSolver solver(recording, work);
  Calibration result{.gpu = recording.gpu};
  for (std::size_t index = 0; index < work.size(); ++index) {
    result.work.push_back({work[index].name, work[index].seconds, solver.seconds(index, {})});
  }
  TimeParameters& parameters = result.gpu.time_parameters;
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t index = 0; index < work.size(); ++index) {
      std::string& chosen = result.work[index].parameter;
      parameters.erase(std::exchange(chosen, {}));
      for (const std::string& name : work[index].parameters) {
        const std::optional<double> value = solver.solve(index, name, parameters);
        if (!value) continue;
        parameters[chosen = name] = *value;
        break;
      }
    }
  }
  for (std::size_t index = 0; index < work.size(); ++index) {
    result.work[index].seconds_after = solver.seconds(index, parameters);
  }
  return result;
}

}  // namespace dryfit
