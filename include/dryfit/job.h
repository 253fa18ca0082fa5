#pragma once

#include <algorithm>
#include <cstdint>

namespace dryfit {

/// The most ranks of one job that a dry run gives a process each.
inline constexpr std::size_t kMostRunningRanks = 64;

/// What `run` reports on. Beside `Job::rank`, it always runs the ranks that this one exchanges messages with.
enum class Ranks : std::uint8_t {
  needed,  ///< The neediest of those.
  chosen,  ///< `Job::rank`, unless another runs out of memory. Any rank but 0 counts as chosen.
  all      ///< The neediest, after looking for more ranks that differ.
};

/// A job on several GPUs. Ranks fill nodes in order, as under torchrun.
struct Job {
  std::int64_t world_size = 1;
  std::int64_t rank = 0;
  std::int64_t gpus_per_node = 8;
  std::int64_t network_gbps = 200;  ///< Gigabits a second between nodes, for each GPU.
  Ranks ranks = Ranks::needed;
  std::int64_t devices = 1;  ///< The cards that one process uses. A job of several ranks has one for each.

  [[nodiscard]] std::int64_t local_rank() const { return rank % gpus_per_node; }
  [[nodiscard]] std::int64_t local_world_size() const { return std::min(world_size, gpus_per_node); }
  bool operator==(const Job&) const = default;
};

/// Throws UsageError for a figure out of range.
void validate(const Job& job);

}  // namespace dryfit
