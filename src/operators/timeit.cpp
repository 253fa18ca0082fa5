#include <fmt/format.h>

#include <cmath>

#include "dryfit/error.h"
#include "dryfit/operator_analysis.h"
#include "dryfit/study.h"
#include "measure/real_machine.h"
#include "measure/timing.h"

namespace dryfit {

OperatorTiming custom_timeit(const std::function<void()>& function, std::int64_t number, std::int64_t ignore_n,
                             const std::function<double()>& clock) {
  if (ignore_n < 0 || number <= ignore_n) {
    throw UsageError(
        fmt::format("Ignoring {} of {} calls leaves no sample. ignore_n must be from 0 to one less than the calls.",
                    ignore_n, number));
  }
  const auto now = [&] {
    synchronize_gpus();
    return read_clock(clock);
  };
  Samples seconds;
  for (std::int64_t call = 0; call < number; ++call) {
    const double start = now();
    function();
    const double end = now();
    if (call >= ignore_n) seconds.samples.push_back(end - start);
  }
  const std::int64_t count = number - ignore_n;
  // The population's deviation, as NumPy's std gives it.
  const double deviation = seconds.deviation() * std::sqrt(1 - (1 / static_cast<double>(count)));
  return {.mean = seconds.mean(), .std = deviation, .min = seconds.min(), .count = count};
}

}  // namespace dryfit
