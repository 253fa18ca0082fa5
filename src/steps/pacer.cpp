#include "steps/pacer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "dryfit/units.h"

namespace dryfit::steps {
namespace {

constexpr double kHurryShare = 0.75;
constexpr std::int64_t kStudiedSteps = 8;

}  // namespace

void Pacer::measure(double seconds, std::int64_t steps) {
  if (seconds - mark_seconds_ < std::min(2.0, cap_seconds_ / 24) || steps == mark_steps_) return;
  seconds_per_step_ = (seconds - mark_seconds_) / static_cast<double>(steps - mark_steps_);
  mark_seconds_ = seconds;
  mark_steps_ = steps;
}

bool Pacer::is_too_long(double seconds, std::int64_t steps, std::optional<double> steps_left) const {
  constexpr std::int64_t kFewestFollowed = 1 << 14;
  constexpr std::int64_t kMostFollowed = 1 << 18;
  if (steps < kFewestFollowed && seconds < cap_seconds_ / 8) return false;
  if (!steps_left) return steps >= kMostFollowed / 2 || seconds > cap_seconds_ / 3;
  return *steps_left > kMostFollowed || seconds + (*steps_left * seconds_per_step_) > cap_seconds_;
}

Pacer::Order Pacer::next(double seconds, std::int64_t steps, std::optional<double> steps_left) {
  if (seconds > cap_seconds_) return Order::stop;
  measure(seconds, steps);
  const bool will_just_end = steps_left && seconds + (1.5 * *steps_left * seconds_per_step_) < cap_seconds_;
  if (seconds > kHurryShare * cap_seconds_ && !is_hurried() && !will_just_end) {
    next_look_ = steps + kStudiedSteps;
    return std::exchange(stage_, Stage::hurried) == Stage::following ? Order::study : Order::go_on;
  }
  if (steps < next_look_) return Order::go_on;
  if (stage_ != Stage::following) {
    next_look_ = steps + kStudiedSteps + (steps / 2);
    return Order::judge;
  }
  if (!is_too_long(seconds, steps, steps_left)) return Order::go_on;
  stage_ = Stage::studying;
  next_look_ = steps + kStudiedSteps;
  return Order::study;
}

void Pacer::judge(bool would_lose_something) {
  if (stage_ == Stage::studying) stage_ = would_lose_something ? Stage::following : Stage::shortening;
}

double Pacer::seconds_left(double seconds, std::optional<double> steps_left) const {
  const double most = std::max(cap_seconds_ - seconds, 0.0);
  return steps_left && seconds_per_step_ > 0 ? std::min(*steps_left * seconds_per_step_, most) : most;
}

std::string describe_progress(std::int64_t steps, std::optional<double> steps_left, std::int64_t peak_bytes,
                              double seconds_left) {
  constexpr int kWidth = 16;
  const std::string rest =
      fmt::format("peak {}, about {:.0f} s left", format_bytes(peak_bytes), std::ceil(seconds_left));
  if (!steps_left) return fmt::format("dryfit: step {}, {}", format_count(steps), rest);
  const double all = std::max(static_cast<double>(steps) + std::min(*steps_left, 1e18), 1.0);
  const auto filled = static_cast<std::size_t>(kWidth * static_cast<double>(steps) / all);
  return fmt::format("dryfit: [{:<{}}] step {} of {}, {}", std::string(filled, '#'), kWidth, format_count(steps),
                     format_count(std::llround(all)), rest);
}

}  // namespace dryfit::steps
