#include "device/ranks/mailbox.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <algorithm>

#include "base/files.h"

namespace dryfit::device {
namespace {

/// In a log, the key, the parts and the values follow it.
struct MessageHead {
  std::int64_t key_bytes = 0;
  std::int64_t parts = 0;
  std::int64_t value_bytes = 0;
  std::int64_t bytes = 0;
  std::int64_t contents = 0;

  [[nodiscard]] std::int64_t part_bytes() const { return parts * std::int64_t{sizeof parts}; }
  [[nodiscard]] std::int64_t whole_bytes() const {
    return std::int64_t{sizeof(MessageHead)} + key_bytes + part_bytes() + value_bytes;
  }
};

MessageHead read_head(std::ifstream& file, std::streamoff place, std::string& key) {
  MessageHead head;
  file.seekg(place).read(reinterpret_cast<char*>(&head), sizeof head);
  key.resize(head.key_bytes);
  file.read(key.data(), head.key_bytes);
  return head;
}

}  // namespace

Mailbox::Mailbox(PeerLink link, std::int64_t rank)
    : link_(std::move(link)), rank_(rank), own_log_(file_of(rank, "log"), std::ios::binary) {
  std::ofstream(file_of(rank, "wanted")).close();
}

std::filesystem::path Mailbox::file_of(std::int64_t rank, std::string_view kind) const {
  return link_.folder / fmt::format("{}.{}", rank, kind);
}

bool Mailbox::is_running(std::int64_t rank) const {
  return logs_.contains(rank) || std::filesystem::exists(file_of(rank, "wanted"));
}

bool Mailbox::has_ended(std::int64_t rank) const { return std::filesystem::exists(file_of(rank, "ended")); }

bool Mailbox::want(const std::vector<std::int64_t>& ranks) {
  if (ranks.size() > kMostRunningRanks) return false;
  std::size_t count = std::ranges::count_if(ranks, [&](std::int64_t rank) { return !is_running(rank); });
  if (count == 0) return true;
  for (const auto& entry : std::filesystem::directory_iterator(link_.folder))
    count += static_cast<std::size_t>(entry.path().extension() == ".wanted");
  if (count > kMostRunningRanks) return false;
  for (const std::int64_t rank : ranks) std::ofstream(file_of(rank, "wanted")).close();
  link_.start();
  return true;
}

void Mailbox::post(const std::string& key, const Message& message) {
  const MessageHead head{std::ssize(key), std::ssize(message.parts), std::ssize(message.values), message.bytes,
                         static_cast<std::int64_t>(message.contents)};
  own_log_.write(reinterpret_cast<const char*>(&head), sizeof head) << key;
  own_log_.write(reinterpret_cast<const char*>(message.parts.data()), head.part_bytes()) << message.values;
  TORCH_CHECK(own_log_.flush(), "Cannot write to ", link_.folder, " for the other ranks. Free some room on that disk.");
}

bool Mailbox::has_posted(std::int64_t rank, const std::string& key) {
  Log& log = logs_[rank];
  if (log.places.contains(key)) return true;
  if (!log.file.is_open()) log.file.open(file_of(rank, "log"), std::ios::binary);
  log.file.clear();
  const std::streamoff size = log.file.seekg(0, std::ios::end).tellg();
  for (std::string found; size - log.indexed >= std::streamoff{sizeof(MessageHead)};) {
    const std::int64_t bytes = read_head(log.file, log.indexed, found).whole_bytes();
    if (size - log.indexed < bytes) break;  // It is still being written.
    log.places.emplace(found, log.indexed);
    log.indexed += bytes;
  }
  return log.places.contains(key);
}

Message Mailbox::read(std::int64_t rank, const std::string& key) {
  Log& log = logs_.at(rank);
  log.file.clear();
  std::string found;
  const MessageHead head = read_head(log.file, log.places.at(key), found);
  Message message{static_cast<Contents>(head.contents), head.bytes, std::vector<std::int64_t>(head.parts),
                  std::string(head.value_bytes, '\0')};
  log.file.read(reinterpret_cast<char*>(message.parts.data()), head.part_bytes());
  log.file.read(message.values.data(), head.value_bytes);
  return message;
}

// A rank that has waited for a while says in R.waits for what. It cannot post until that comes.
bool Mailbox::is_in_circle(bool can_do_without) {
  std::vector<std::pair<std::int64_t, std::string>> awaited;
  for (std::int64_t rank = rank_; awaited.empty() || rank != rank_;) {
    std::ifstream file(file_of(rank, "waits"));
    bool gives_up_first = false;
    std::string key;
    if (!std::getline(file >> rank >> gives_up_first >> std::ws, key) || awaited.size() > kMostRunningRanks)
      return false;
    if (gives_up_first && !can_do_without) return false;
    awaited.emplace_back(rank, key);
  }
  return std::ranges::none_of(awaited, [&](const auto& each) { return has_posted(each.first, each.second); });
}

std::optional<Message> Mailbox::fetch(std::int64_t rank, const std::string& key, bool can_do_without) {
  constexpr double kShortestPause = 2e-4;
  constexpr double kLongestPause = 0.02;
  constexpr double kSecondsBetweenChecks = 0.5;
  double waited = 0;
  double next_check = kSecondsBetweenChecks;
  const auto stop_waiting = c10::make_scope_exit([&] {
    std::error_code ignored;
    if (next_check > kSecondsBetweenChecks) std::filesystem::remove(file_of(rank_, "waits"), ignored);
  });
  while (!has_posted(rank, key)) {
    if (has_ended(rank) && !has_posted(rank, key)) return std::nullopt;
    if (waited >= next_check) {
      if (next_check == kSecondsBetweenChecks)
        write_file(file_of(rank_, "waits"), fmt::format("{} {:d} {}\n", rank, can_do_without, key), true);
      next_check += kSecondsBetweenChecks;
      if (is_in_circle(can_do_without)) return std::nullopt;
    }
    const double pause = std::clamp(waited / 8, kShortestPause, kLongestPause);
    link_.pause(pause);
    waited += pause;
  }
  return read(rank, key);
}

}  // namespace dryfit::device
