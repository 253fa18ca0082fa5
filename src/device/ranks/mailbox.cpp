#include "device/ranks/mailbox.h"

#include <algorithm>
#include <cstring>

#include "dryfit/job.h"

namespace dryfit::device {
namespace {

/// The parts and then the values follow it.
struct MessageHead {
  std::int64_t contents = 0;
  std::int64_t bytes = 0;
  std::size_t parts = 0;
};

}  // namespace

bool Mailbox::is_running(std::int64_t rank) {
  if (!running_.contains(rank)) running_ = link_.running();
  return running_.contains(rank);
}

bool Mailbox::want(const std::vector<std::int64_t>& ranks) {
  if (std::ranges::all_of(ranks, [&](std::int64_t rank) { return running_.contains(rank); })) return true;
  if (ranks.size() > kMostRunningRanks || !link_.want(ranks)) return false;
  running_.insert(ranks.begin(), ranks.end());
  return true;
}

void Mailbox::post(const std::string& key, const Message& message) const {
  const MessageHead head{static_cast<std::int64_t>(message.contents), message.bytes, message.parts.size()};
  std::string bytes(reinterpret_cast<const char*>(&head), sizeof head);
  bytes.append(reinterpret_cast<const char*>(message.parts.data()), head.parts * sizeof(std::int64_t));
  link_.post(key, bytes += message.values);
}

std::optional<Message> Mailbox::fetch(std::int64_t rank, const std::string& key, bool can_do_without) {
  const auto [bytes, has_ended] = link_.fetch(rank, key, can_do_without);
  if (has_ended) ended_.insert(rank);
  if (!bytes) return std::nullopt;
  MessageHead head;
  std::memcpy(&head, bytes->data(), sizeof head);
  const std::size_t part_bytes = head.parts * sizeof(std::int64_t);
  Message message{static_cast<Contents>(head.contents), head.bytes, std::vector<std::int64_t>(head.parts),
                  bytes->substr(sizeof head + part_bytes)};
  bytes->copy(reinterpret_cast<char*>(message.parts.data()), part_bytes, sizeof head);
  return message;
}

}  // namespace dryfit::device
