#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// What a command would have done to the world, and what dryfit lets it do.
namespace dryfit {

/// What a command's connections may reach, besides the servers that it starts itself.
enum class Network : std::uint8_t {
  reads,  ///< HTTP's reads get out. Its writes seem to succeed, and any other connection is refused.
  open,   ///< There is no gate.
  none    ///< Nothing gets out.
};

/// Throws UsageError for a name that is none of these.
Network parse_network(std::string_view name);
std::string_view name_of(Network network);

/// Something that a command tried to send outside.
struct KeptIn {
  std::string kind;  ///< "request", "connection" or "signal".
  std::string target;
  bool operator==(const KeptIn&) const = default;
};

/// The files that a command wrote, changed or deleted, as it saw them. None of that really happened.
struct FileOutcome {
  std::vector<std::string> delivered;  ///< Only in results of dryfit 0.1, which put some new files in their places.
  std::vector<std::string> held_back;  ///< New, and left in the scratch folder.
  std::vector<std::string> spared;     ///< They existed, and are as they were.
  std::string scratch_folder;
  std::vector<std::string> cached;  ///< An earlier run made them, and this one got them from dryfit's cache.
  bool operator==(const FileOutcome&) const = default;
};

}  // namespace dryfit
