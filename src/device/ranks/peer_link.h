#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

// Lets the open virtual GPU exchange messages with those of other ranks, each in a process of its own.
namespace dryfit {

/// This rank's requests to the supervisor. command/protocol.h says what each does. All may throw.
struct PeerLink {
  struct Fetched {
    std::optional<std::string> bytes;
    bool has_ended = false;
  };

  std::function<std::set<std::int64_t>()> running;
  std::function<bool(const std::vector<std::int64_t>&)> want;
  std::function<void(const std::string& key, const std::string& bytes)> post;
  std::function<Fetched(std::int64_t peer, const std::string& key, bool can_do_without)> fetch;
  std::function<void(std::int64_t)> leave_with;
  bool runs_roots = false;  ///< The root of a broadcast of a few whole numbers is run too.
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
