#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <set>

#include "dryfit/recording.h"
#include "sandbox/changes.h"

namespace dryfit::launch {

/// A point in a run, after which nothing that the command writes can be trusted.
struct Moment {
  /// The file system's own time, in nanoseconds. All earlier changes have a smaller one, and no later change has.
  std::int64_t time = 0;
  std::set<ino_t> files_being_written;
};

/// The time for a Moment. It waits for the file system's clock to tick.
std::int64_t file_system_time(const Scratch& scratch);

/// The new files that were finished at some Moment, each with its inode and the time of its last change.
using Finished = std::map<fs::path, std::pair<ino_t, std::int64_t>>;
Finished finished_at(const Moment& moment, const Changes& changes);

/// Puts the finished files that have not changed since in their places, and moves the command's others to
/// `scratch.kept()`. It never replaces anything.
FileOutcome deliver(const Changes& changes, const Finished& finished, const Scratch& scratch);

}  // namespace dryfit::launch
