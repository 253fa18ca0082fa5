// How a Recording's steps differ from one another.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <tuple>

#include "core/analysis/analysis.h"
#include "dryfit/units.h"

namespace dryfit {
namespace {

struct StepWork {
  std::int64_t operations = 0;
  double flops = 0;
};

StepWork work_of(const Recording& recording, const Step& step) {
  StepWork work;
  for (const Event& event : events_of(recording, step)) {
    if (event.kind != EventKind::operation) continue;
    work.operations += static_cast<int>(event.value <= 1);  // A graph's replay counts as one.
    work.flops += recording.signatures[event.subject].work.flops;
  }
  return work;
}

/// The unrounded bytes that a step leaves behind, less those that it frees.
std::int64_t bytes_kept(const Recording& recording, const Step& step) {
  std::int64_t bytes = 0;
  for (const Event& event : events_of(recording, step)) {
    if (event.kind == EventKind::allocate) bytes += recording.allocations[event.subject].requested_bytes;
    if (event.kind == EventKind::free) bytes -= recording.allocations[event.subject].requested_bytes;
  }
  return bytes;
}

/// Whether a shortened pass gave this step the data's largest batch, which no ordinary step has.
bool has_largest_batch(const Recording& recording, const Step& step) {
  return recording.look_ahead && std::ranges::any_of(recording.look_ahead->passes, [&](const LoaderPass& pass) {
           return pass.trains && !pass.largest.empty() && pass.largest_event < step.end && step.end <= pass.end;
         });
}

}  // namespace

Step Recording::steady_step() const {
  if (steps.size() < 3) return steps.empty() ? Step{0, events.size()} : steps.back();
  std::vector<Step> whole;
  for (std::size_t place = 1; place < steps.size(); ++place) {
    // Ranks are timed together, and have only their first steps in common.
    const bool follows_on = steps[place].is_whole && std::cmp_equal(number_of_step(place), place + 1);
    if (!follows_on && !channels.empty()) break;
    if (steps[place].is_whole) whole.push_back(steps[place]);
  }
  if (whole.empty()) return steps[1];
  // An epoch may end in a step with fewer samples.
  std::vector<std::int64_t> samples(whole.size());
  std::ranges::transform(whole, samples.begin(), &Step::samples);
  std::ranges::sort(samples);
  const double mean_seconds = course ? course->step_seconds : 0;
  Step best;
  std::optional<std::tuple<bool, std::int64_t, double>> least;
  for (const Step& step : whole) {
    if (step.samples < samples[samples.size() / 2]) continue;
    const StepWork work = work_of(*this, step);
    const double distance = mean_seconds > 0 ? std::abs(step.seconds - mean_seconds) : -work.flops;
    if (const std::tuple rank(has_largest_batch(*this, step), work.operations, distance); !least || rank <= *least) {
      least = rank;
      best = step;
    }
  }
  return best;
}

std::int64_t growth_bytes_per_step(const Recording& recording) {
  if (recording.steps.size() < 3) return 0;  // The first step always keeps something.
  const auto last = std::span(recording.steps).last(2);
  return std::max<std::int64_t>(std::min(bytes_kept(recording, last[0]), bytes_kept(recording, last[1])), 0);
}

std::string describe_uneven_steps(const Recording& recording) {
  constexpr double kNotableExcess = 1.05;
  if (recording.steps.size() < 3 || (recording.course && recording.course->step_seconds > 0)) return "";
  const Step steady = recording.steady_step();
  const double own = work_of(recording, steady).flops;
  double mean = 0;
  for (const Step& step : std::span(recording.steps).subspan(1))
    mean += work_of(recording, step).flops / static_cast<double>(recording.steps.size() - 1);
  if (mean <= kNotableExcess * own && own <= kNotableExcess * mean) return "";
  return fmt::format(
      "The steps differ. Time and FLOPs are those of step {}, which does {}. With whatever ran between them, such as "
      "validation, the steps after the first average {}.",
      1 + (std::ranges::find(recording.steps, steady) - recording.steps.begin()), format_flops(own),
      format_flops(mean));
}

}  // namespace dryfit
