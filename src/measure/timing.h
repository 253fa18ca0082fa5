#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <vector>

namespace dryfit {

/// Seconds on `clock`, or on the monotonic clock if there is none.
inline double read_clock(const std::function<double()>& clock = {}) {
  return clock ? clock() : std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// The order of `count` cases in one round. Each round starts one case later, so that a drift in the machine's speed
/// hits all alike.
inline std::vector<std::size_t> turns_in_round(std::size_t count, std::int64_t round) {
  std::vector<std::size_t> turns(count);
  for (std::size_t turn = 0; turn < count; ++turn) turns[turn] = (turn + round) % count;
  return turns;
}

}  // namespace dryfit
