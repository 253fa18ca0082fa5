#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "core/timing/joined_clock.h"
#include "dryfit/summary.h"

namespace dryfit {

/// Whether it has several members, which `join_ranks` can put on one clock.
inline bool has_joined_times(const Estimate& estimate) {
  const auto has_time = [](const Estimate& member) { return member.time.has_value(); };
  return !estimate.members.empty() && std::ranges::all_of(estimate.members, has_time);
}

/// Places a Recording's operations in time. Where no time is predicted, each takes a microsecond.
class Playback {
 public:
  Playback(const Estimate& estimate, std::size_t first_event) : recording_(*estimate.recording), next_(first_event) {
    if (estimate.time) clock_.emplace(recording_, TimeParameters{});
  }

  /// From the start, on the clock that it shares with other ranks.
  Playback(const Estimate& estimate, const RankTimes& times) : Playback(estimate, 0) { meetings_ = times.meetings; }

  /// Plays the events before `end`, and returns the span of the last one.
  Clock::Span play_to(std::size_t end) {
    Clock::Span span;
    for (; next_ < end; ++next_) {
      const Event& event = recording_.events[next_];
      const double start = seconds();
      operations_ += static_cast<int>(event.kind == EventKind::operation);
      if (event.kind == EventKind::meet && clock_ && !meetings_.empty()) {
        clock_->hold(event.stream, meetings_.front());
        meetings_ = meetings_.subspan(1);
      }
      span = clock_ ? clock_->advance(event) : Clock::Span{start, seconds()};
    }
    return span;
  }

  /// Starts again from `event`, at zero seconds.
  void rewind(std::size_t event, bool keep_queue) {
    if (clock_ && !keep_queue) clock_.emplace(recording_, TimeParameters{});
    start_ = clock_ ? clock_->seconds() : 0;
    operations_ = 0;
    next_ = event;
  }

  [[nodiscard]] double seconds() const {
    return clock_ ? clock_->seconds() - start_ : static_cast<double>(operations_) * 1e-6;
  }
  [[nodiscard]] std::int64_t operations() const { return operations_; }

 private:
  const Recording& recording_;
  std::optional<Clock> clock_;
  std::span<const double> meetings_;
  std::size_t next_;
  std::int64_t operations_ = 0;
  double start_ = 0;
};

}  // namespace dryfit
