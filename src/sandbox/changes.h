#pragma once

#include <map>
#include <set>

#include "sandbox/forms.h"

namespace dryfit::sandbox {

/// What a command has done to the files, by their real paths.
struct Changes {
  /// Where each new file or link is now. That may be one of the user's own files, if the command renamed it.
  std::map<fs::path, fs::path> created;
  /// The earlier files that it changed, with where its version is; and those that it deleted, with an empty path.
  std::map<fs::path, fs::path> spared;
  std::set<fs::path> new_folders;
};

Changes find_changes(const Scratch& scratch, Form form);

}  // namespace dryfit::sandbox
