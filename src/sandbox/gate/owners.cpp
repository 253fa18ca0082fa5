#include "sandbox/gate/owners.h"

#include <fmt/format.h>

#include <cstring>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>

#include "sandbox/processes.h"

namespace dryfit::gate {
namespace {

std::vector<std::string> columns_of(const std::string& line) {
  std::istringstream words(line);
  return {std::istream_iterator<std::string>(words), {}};
}

/// The sockets are given by their inodes. One of another's among them is enough.
Owner owner_of(const std::vector<std::string>& sockets) {
  static std::set<std::string> own;
  static std::set<std::vector<std::string>> others;
  const auto are_own = [&] {
    return std::ranges::all_of(sockets,
                               [](const std::string& inode) { return own.contains("socket:[" + inode + "]"); });
  };
  if (sockets.empty()) return Owner::nobody;
  if (are_own()) return Owner::command;
  if (others.contains(sockets)) return Owner::another;
  own.clear();
  for (const pid_t member : sandbox::descendants_of(::getpid())) {
    std::error_code ignored;
    for (const fs::path& link : sandbox::entries_of(fmt::format("/proc/{}/fd", member)))
      own.insert(fs::read_symlink(link, ignored));
  }
  if (are_own()) return Owner::command;
  others.insert(sockets);
  return Owner::another;
}

/// The kernel prints an address as 32-bit words in this machine's byte order, then a colon and the port.
Address listed_address(const std::string& text) {
  constexpr std::size_t kDigits = 8;
  const std::size_t colon = text.find(':');
  sockaddr_storage storage{.ss_family = static_cast<sa_family_t>(colon == kDigits ? AF_INET : AF_INET6)};
  char* const bytes = reinterpret_cast<char*>(&storage) +
                      (colon == kDigits ? offsetof(sockaddr_in, sin_addr) : offsetof(sockaddr_in6, sin6_addr));
  for (std::size_t word = 0; word < std::min<std::size_t>(colon / kDigits, 4); ++word) {
    const auto value = static_cast<std::uint32_t>(std::stoul(text.substr(word * kDigits, kDigits), nullptr, 16));
    std::memcpy(bytes + (word * sizeof value), &value, sizeof value);
  }
  return Address(storage).with_port(std::stoi(text.substr(colon + 1), nullptr, 16));
}

}  // namespace

bool is_member(pid_t process) {
  std::optional<pid_t> ancestor = sandbox::parent_of(process);
  while (ancestor && *ancestor != ::getpid()) ancestor = sandbox::parent_of(*ancestor);
  return ancestor.has_value();
}

Owner owner_of_port(const Address& address, bool is_stream) {
  constexpr std::size_t kAddress = 1, kState = 3, kInode = 9;  // NOLINT(readability-isolate-declaration)
  const std::string host = address.host() == "0.0.0.0" ? "127.0.0.1" : address.host() == "::" ? "::1" : address.host();
  std::vector<std::string> exact;
  std::vector<std::string> any;
  for (const char* version : {"", "6"}) {
    if (!exact.empty()) break;
    std::ifstream table(fmt::format("/proc/net/{}{}", is_stream ? "tcp" : "udp", version));
    std::string line;
    for (std::getline(table, line); std::getline(table, line);) {
      const std::vector<std::string> columns = columns_of(line);
      // Linux lists the listening sockets first, and reading the rest is slow.
      const bool listens = columns.size() > kInode && (!is_stream || columns[kState] == "0A");
      if (!listens && !(exact.empty() && any.empty())) break;
      if (!listens) continue;
      const Address bound = listed_address(columns[kAddress]);
      if (bound.port() != address.port()) continue;
      const bool takes_any = bound.host() == "::" || (bound.host() == "0.0.0.0" && address.family() == AF_INET);
      if (takes_any || bound.host() == host) (takes_any ? any : exact).push_back(columns[kInode]);
    }
  }
  return owner_of(exact.empty() ? any : exact);
}

Owner owner_of_abstract(std::string_view name) {
  constexpr std::size_t kFlags = 3, kType = 4, kInode = 6;  // NOLINT(readability-isolate-declaration)
  std::string listed = " " + std::string(name);
  std::ranges::replace(listed, '\0', '@');
  std::vector<std::string> sockets;
  std::ifstream table("/proc/net/unix");
  for (std::string line; std::getline(table, line);) {
    if (!line.ends_with(listed)) continue;
    // The connections that a listener has accepted bear its name too.
    const std::vector<std::string> columns = columns_of(line);
    if (columns.at(kFlags) == "00010000" || columns.at(kType) == "0002") sockets.push_back(columns.at(kInode));
  }
  return owner_of(sockets);
}

}  // namespace dryfit::gate
