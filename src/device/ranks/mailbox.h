#pragma once

#include <set>

#include "device/memory/storage.h"
#include "device/ranks/peer_link.h"

namespace dryfit::device {

/// What one rank learns of a tensor that another has sent.
struct Message {
  Contents contents = Contents::unknown;
  std::int64_t bytes = 0;           ///< The tensor's, whether or not its values came along.
  std::vector<std::int64_t> parts;  ///< In an all-to-all: the elements for each rank.
  std::string values;
};

/// One rank's messages to and from the others. Posting never waits, and what is posted stays, so a rank that starts
/// late can catch up.
class Mailbox {
 public:
  explicit Mailbox(PeerLink link) : link_(std::move(link)) {}

  [[nodiscard]] const PeerLink& link() const { return link_; }
  /// Also true of one that is about to start, or has ended.
  bool is_running(std::int64_t rank);
  /// As far as `fetch` has found.
  [[nodiscard]] bool has_ended(std::int64_t rank) const { return ended_.contains(rank); }
  /// False, and none is started, if the job would have too many processes.
  bool want(const std::vector<std::int64_t>& ranks);

  void post(const std::string& key, const Message& message) const;
  /// Waits for what `rank` posts under `key`. No value if that rank has ended, or waits for this one in turn. In such a
  /// circle, a rank that `can_do_without` gives up first.
  std::optional<Message> fetch(std::int64_t rank, const std::string& key, bool can_do_without);

 private:
  PeerLink link_;
  std::set<std::int64_t> running_;
  std::set<std::int64_t> ended_;
};

}  // namespace dryfit::device
