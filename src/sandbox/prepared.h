#pragma once

#include <functional>

#include "sandbox/changes.h"
#include "sandbox/journal.h"

namespace dryfit::sandbox {

/// The command's files at some point in its run.
struct Finished {
  std::map<fs::path, std::string> files;  ///< The new ones that no process was writing, with their states.
  std::set<fs::path> folders;
  std::set<fs::path> changed;  ///< The user's files.
  Journal::Time time = 0;

  /// Whether the file was finished then, and has not changed since.
  [[nodiscard]] bool holds(const fs::path& path, const fs::path& source) const;
};

/// The highest folder above a new file that the user does not have, or else the file.
fs::path root_of(fs::path path);

/// What a script made because it found something missing, as far as a later run could take it in place of that work.
/// Only the files count for which `is_scripts(path, source)` holds.
Offered prepared_files(const Changes& changes, const Finished& finished, const Journal& journal,
                       const std::function<bool(const fs::path&, const fs::path&)>& is_scripts);

}  // namespace dryfit::sandbox
