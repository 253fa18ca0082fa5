#pragma once

#include <cstddef>
#include <limits>
#include <map>

#include "sandbox/preload/contract.h"
#include "sandbox/system.h"

namespace dryfit::sandbox {

/// What a command's processes have recorded of their files. A time is where a record ends in the file.
struct Journal {
  using Time = std::size_t;
  static constexpr Time kNever = std::numeric_limits<Time>::max();

  struct Uses {
    Time first_asked = kNever;
    Time first_read = kNever;
    Time last_read = 0;
    Time first_written = kNever;
    Time last_written = 0;
    bool was_extended = false;
  };

  explicit Journal(const fs::path& file);
  [[nodiscard]] Uses of(const fs::path& path) const { return files.contains(path) ? files.at(path) : Uses(); }
  /// Of a file, or of a folder and all that is in it.
  [[nodiscard]] Uses within(const fs::path& path) const;

  bool is_whole = false;
  std::map<fs::path, Uses> files;          ///< Their folders are free of links, as the sandbox's are.
  std::map<fs::path, Time> through_links;  ///< The paths that passed a link, as they were given.
  Time first_gap = kNever;                 ///< From here on, reads may be missing.
};

}  // namespace dryfit::sandbox
