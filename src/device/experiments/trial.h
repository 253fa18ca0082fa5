#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "device/experiments/judge.h"

namespace dryfit::experiments {

/// What a trial writes as it goes, in memory that it shares with its judge. So it is there however the trial ends.
struct TrialLog {
  static constexpr std::size_t kMostSites = 1 << 15;
  struct Site {
    std::uint64_t key;
    Requests requests;
  };

  Ending ending;
  bool has_read;
  std::size_t steps;
  std::int64_t operations;
  std::int64_t peak_bytes;
  std::int64_t operations_at_peak;
  std::size_t site_count;
  std::array<Site, kMostSites> sites;

  [[nodiscard]] Trial trial() const;
};

/// Inside a trial: logs the GPU's requests, and ends the process once it has seen the rest of this step and the next.
class TrialWatch {
 public:
  explicit TrialWatch(TrialLog& log);

  /// The place that the experiment is about is being read.
  void note_read();
  void catch_up();
  [[noreturn]] void end(Ending ending);

 private:
  void note_enough();
  void log_events();

  TrialLog& log_;
  std::size_t first_event_;
  std::size_t next_event_;
  std::size_t first_steps_;
  std::optional<std::size_t> events_before_;   ///< Since the last step ended, if one has.
  std::vector<std::int64_t> allocated_bytes_;  ///< On each card.
  std::map<std::uint64_t, std::size_t> rows_;
};

}  // namespace dryfit::experiments
