#pragma once

#include <fstream>
#include <map>
#include <unordered_map>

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

/// One rank's end of the folder that a job's processes share. Posting never waits, and what is posted stays, so a rank
/// that starts late can catch up.
class Mailbox {
 public:
  Mailbox(PeerLink link, std::int64_t rank);

  [[nodiscard]] const PeerLink& link() const { return link_; }
  /// Also true of one that is about to start, or has ended.
  [[nodiscard]] bool is_running(std::int64_t rank) const;
  [[nodiscard]] bool has_ended(std::int64_t rank) const;
  /// False, and none is started, if the job would have too many processes.
  bool want(const std::vector<std::int64_t>& ranks);

  void post(const std::string& key, const Message& message);
  /// Waits for what `rank` posts under `key`. No value if that rank has ended, or waits for this one in turn. In such a
  /// circle, a rank that `can_do_without` gives up first.
  std::optional<Message> fetch(std::int64_t rank, const std::string& key, bool can_do_without);

 private:
  struct Log {
    std::ifstream file;
    std::streamoff indexed = 0;
    std::unordered_map<std::string, std::streamoff> places;
  };

  [[nodiscard]] std::filesystem::path file_of(std::int64_t rank, std::string_view kind) const;
  bool has_posted(std::int64_t rank, const std::string& key);
  Message read(std::int64_t rank, const std::string& key);
  bool is_in_circle(bool can_do_without);

  PeerLink link_;
  std::int64_t rank_;
  std::ofstream own_log_;
  std::map<std::int64_t, Log> logs_;
};

}  // namespace dryfit::device
