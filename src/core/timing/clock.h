#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "dryfit/step_time.h"

namespace dryfit {

enum class Bound : std::uint8_t { compute, memory, launches, transfers, communication };

/// What one operation costs when nothing holds it up.
struct KernelTime {
  double device_seconds = 0;   ///< Its kernels' work, on a card that was at rest.
  double throttled_share = 0;  ///< How much longer that takes on a card that has long been multiplying.
  double latency_seconds = 0;  ///< The GPU's gaps around its kernels.
  double host_seconds = 0;
  double most_seconds = 0;  ///< Where its FLOPs are unknown: its work if it were a matrix product.
  Bound bound = Bound::memory;
  bool checked = true;  ///< Kernels like it were measured.
};

class CardRates;
class KernelTimer;
struct TimeConstants;

/// Plays a Recording's events one by one: the host issues kernels, and each stream runs its own in order.
/// The Recording may grow meanwhile.
class Clock {
 public:
  using Pace = dryfit::Pace;

  /// When an operation ran on the GPU.
  struct Span {
    double start_seconds = 0;
    double end_seconds = 0;
    double work_seconds = 0;  ///< Without the gaps, and without waiting for the host.
  };

  Clock(const Recording& recording, const TimeParameters& parameters, Pace pace = Pace::expected,
        bool free_collectives = false);

  /// The span is empty for an event that is no operation.
  Span advance(const Event& event);

  /// Before events are played a second time, so that the cache's growth in the first is not taken for a release.
  void forget_reserved_memory() { reserved_bytes_ = 0; }

  /// When the GPU finishes all that has been issued.
  [[nodiscard]] double seconds() const { return finish_; }
  /// When the host has issued it.
  [[nodiscard]] double host_seconds() const { return host_; }
  [[nodiscard]] double seconds_at(std::int64_t mark) const;

  /// When a kernel that was issued now could start on `stream`.
  double ready_seconds(Index stream) { return std::max(streams_[stream], host_); }
  /// The stream waits until then for another rank.
  void hold(Index stream, double seconds) { streams_[stream] = std::max(streams_[stream], seconds); }

  const KernelTime& time_of(Index signature);
  [[nodiscard]] const CardRates& rates() const;

 private:
  Span run(const Event& event);
  Span replay(const Event& event, const KernelTime& time);
  void repeat(const Event& event);
  /// Its kernels' work if they start then, given what else the card has been doing.
  double work_seconds(const KernelTime& time, Index device, double start_seconds);
  void reserve(std::int64_t bytes);
  void wait_for_room();

  struct Queued {
    double end_seconds;
    std::int64_t launches;
  };

  struct Card {
    std::deque<Span> collectives;  ///< Those that may still be running.
    double load = 0;               ///< The share of the recent past that it spent multiplying,
    double load_seconds = 0;       ///< as of this time.
  };

  const Recording& recording_;
  std::shared_ptr<const KernelTimer> timer_;
  const TimeConstants& constants_;  ///< The timer's.
  Pace pace_;
  bool free_collectives_;
  std::vector<KernelTime> times_;  ///< By signature.
  std::map<Index, double> streams_;
  std::map<std::int64_t, double> marks_;
  std::deque<Queued> queue_;
  std::vector<Card> cards_;
  double straggling_ = 1;  ///< How much slower the slowest of all ranks is.
  std::int64_t queued_launches_ = 0;
  std::int64_t reserved_bytes_ = 0;
  double host_ = 0;
  double finish_ = 0;
  bool just_synchronized_ = false;
};

}  // namespace dryfit
