#pragma once

#include <cstdint>
#include <map>
#include <vector>

// A fork shares descriptors, shared memory, files and peers with its original. A trial must neither change any of them
// nor take what the original is waiting for.
namespace dryfit::experiments {

/// Where each open file is being read. The original moves on, so it notes them before it forks.
using Offsets = std::map<int, std::int64_t>;
Offsets note_offsets();

class Isolation {
 public:
  /// In the fork: lets go of all that is shared, but for the memory at `kept`.
  Isolation(const Offsets& offsets, const void* kept);

  /// In a trial. From now on writes to files vanish, and it can reach no other process. False if the kernel refuses.
  [[nodiscard]] bool seal() const;

 private:
  struct File {
    int descriptor;
    std::int64_t offset;
    bool was_writable;
  };

  std::vector<File> files_;
};

}  // namespace dryfit::experiments
