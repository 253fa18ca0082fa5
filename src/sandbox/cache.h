#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "sandbox/forms.h"

// dryfit's own store of files that earlier runs made. sandbox/reuse.h decides what goes in, and who gets it.
namespace dryfit::sandbox {

/// Changes when a file's contents do, or a folder's names. Empty where there is nothing.
std::string state_of(const fs::path& path);

/// The same for whatever the path leads to, through any links.
std::string state_of_input(const fs::path& path);

struct RunEnd {
  bool has_failed = false;  ///< Otherwise than by running out of memory.
  bool used_gpu = false;
};

/// Files that belong together. They are offered all or not at all.
struct CacheEntry {
  Offered files;
  std::map<fs::path, std::string> rests_on;  ///< The user's files, each with the `state_of_input` to keep.
  std::string card;                          ///< The GPU that they may depend on; empty if they cannot.
  RunEnd ending;                             ///< Of the run that made them.
};

/// Other runs wait while one of these lives. Files go in and out as hard links, so nothing is copied.
class Cache {
 public:
  Cache();

  /// The names of the entries that start so.
  [[nodiscard]] std::vector<std::string> names(std::string_view start) const;
  /// No value if there is none, or it no longer holds. Its files are linked into `folder`.
  std::optional<CacheEntry> take(const std::string& name, const fs::path& folder);
  /// An entry that cannot be stored is left out. Those that were used longest ago make room.
  void put(const std::string& name, const CacheEntry& entry);
  void touch(const std::string& name);
  void trim();

  struct Size {
    std::int64_t bytes = 0;
    std::int64_t limit_bytes = 0;
  };
  [[nodiscard]] Size size() const;
  /// Also deletes the scratch folders of the runs that are over.
  void clear();

 private:
  /// The entries, what was compiled for the virtual GPU, and Python's bytecode.
  [[nodiscard]] std::vector<fs::path> parts() const;

  fs::path own_ = own_folder();
  fs::path entries_ = own_ / "files";
  std::int64_t limit_bytes_;
  Descriptor lock_;
};

}  // namespace dryfit::sandbox
