#include "steps/trend.h"

#include <utility>

namespace dryfit::steps {

void Trend::note(double value, std::int64_t step, bool is_unbroken) {
  const double before = std::exchange(last_, value).value_or(value);
  if (!(value < before || value > before)) return;
  const int direction = value > before ? 1 : -1;
  if (std::exchange(direction_, direction) == -direction && is_unbroken) ++turns_;
  moved_step_ = step;
}

// The number of an epoch always moves within the last half of the steps.
bool Trend::counts(std::int64_t step) const {
  constexpr int kTurnsOfTwoCycles = 4;
  return has_moved() && turns_ < kTurnsOfTwoCycles && 4 * moved_step_ > step;
}

}  // namespace dryfit::steps
