#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "sandbox/system.h"

namespace dryfit::sandbox {

/// No value if there is no such process.
std::optional<pid_t> parent_of(pid_t process);
std::vector<pid_t> descendants_of(pid_t ancestor);

/// A program and every process that it starts. They hang under a keeper, which adopts their orphans, and kills them all
/// if this process dies.
class ProcessTree {
 public:
  /// `start` runs in the new process and ends in exec. If it throws, so does this constructor, with the same message.
  /// `keeper` is the gate's program and its own arguments, and `inherited` the descriptors that it needs.
  ProcessTree(const std::function<void()>& start, std::vector<std::string> keeper, const std::vector<int>& inherited);
  ProcessTree(const ProcessTree&) = delete;
  ProcessTree& operator=(const ProcessTree&) = delete;
  ~ProcessTree();

  /// The program's own status from waitpid, once it has ended.
  std::optional<int> status();
  /// Becomes readable when the program ends.
  [[nodiscard]] int status_descriptor() const { return status_pipe_.number(); }
  [[nodiscard]] std::vector<pid_t> members() const;
  void send(int signal) const;
  /// The inodes of the files that its processes have open or mapped for writing.
  [[nodiscard]] std::set<ino_t> files_being_written() const;
  /// Kills what is left, and waits for that.
  void end();

 private:
  pid_t keeper_ = -1;
  Descriptor status_pipe_;
  std::optional<int> status_;
};

}  // namespace dryfit::sandbox
