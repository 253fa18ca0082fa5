#pragma once

#include <optional>
#include <vector>

#include "core/timing/clock.h"

// One clock for the ranks of a job. A recv waits for its send, and a collective for the last of its ranks.
namespace dryfit {

/// One rank's times on that clock.
struct RankTimes {
  std::vector<double> meetings;   ///< For each of its `meet` events, when the stream may go on.
  std::vector<double> step_ends;  ///< When its GPU finishes each step.
  double end_seconds = 0;
};

/// A Recording and its `others`, by rank and then by card.
std::vector<const Recording*> members_of(const Recording& recording);

/// Throws Error if the card lacks a rate that a kernel needs.
std::vector<RankTimes> join_ranks(const std::vector<const Recording*>& ranks, Clock::Pace pace = Clock::Pace::expected);

/// The place, among each rank's steps, of the one that stands for a long run. No value if no rank has any.
std::optional<std::size_t> common_step(const std::vector<const Recording*>& ranks);

/// From when the last rank ends the step before, until the last ends this one. Without a step, the whole run.
Clock::Span span_of_step(const std::vector<RankTimes>& times, std::optional<std::size_t> step);

}  // namespace dryfit
