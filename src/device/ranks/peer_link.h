#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

// Lets the open virtual GPU exchange messages with those of other ranks, each in a process of its own.
// dryfit/_agent/ranks.py starts those processes.
namespace dryfit {

/// The most processes that one job may have.
inline constexpr std::size_t kMostRunningRanks = 64;

struct PeerLink {
  /// The ranks share it. R.wanted asks for rank R to run, R.ended says how it ended, and R.log holds all it has sent.
  std::filesystem::path folder;
  std::function<void()> start;                   ///< Called once another rank is wanted.
  std::function<void(double)> pause;             ///< Sleeps for so many seconds. It may throw.
  std::function<void(std::int64_t)> left_alone;  ///< This rank waits for one that has ended. It may throw.
};

void link_peers(PeerLink link);

/// For a process that was forked from another rank's, before it has used its GPU.
void become_rank(std::int64_t rank);

/// Has these ranks run too. Throws if the job would then have too many processes.
void want_ranks(const std::vector<std::int64_t>& ranks);

/// Whether this rank has called `send` or `recv`.
bool has_exchanged_messages();
/// Whether it needs other ranks to make the same steps as it does, as stages and experts do.
bool keeps_step_with_others();

/// The next broadcast of Python objects among these ranks. The source gives its bytes, if it has any. The others get
/// them if the source is running.
std::optional<std::string> broadcast_bytes(const std::string& group, std::int64_t source,
                                           const std::optional<std::string>& bytes);

}  // namespace dryfit
