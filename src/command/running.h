#pragma once

#include <memory>

#include "command/command.h"
#include "sandbox/changes.h"

namespace dryfit::launch {

/// A command that has been started in its sandbox. No process of it outlives this.
class Running {
 public:
  explicit Running(const Command& command);
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;
  ~Running();

  /// Where its processes and this one leave files for each other.
  [[nodiscard]] fs::path folder() const;
  /// False if the command ends, or this process is interrupted, before the file is there.
  bool wait_for(const fs::path& file);
  [[nodiscard]] Changes changes() const;
  /// What its processes have given to `process.assume` and `process.warn`.
  [[nodiscard]] std::vector<Assumption> notes() const;
  /// Waits for its end, and delivers its files.
  Outcome finish(Files files);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace dryfit::launch
