#pragma once

#include <memory>

#include "command/attempts.h"
#include "command/supervisor.h"
#include "dryfit/run.h"

namespace dryfit::command {

/// Runs one launch line after another, each in a fork of a process that has imported their libraries. Every run finds
/// the user's files as they were.
class Trials {
 public:
  struct Result {
    RunResult run;
    std::string output;  ///< What the command printed, with its secrets hidden.
  };

  Result run(const std::vector<std::string>& words, const RunOptions& options);

 private:
  Attempt run_once(const Command& command, const RunOptions& options);
  void start(Command command);
  void serve_until(const std::function<bool()>& is_done);
  void plan_clean_up();

  std::unique_ptr<Supervisor> server_;
  sandbox::Changes at_start_;
  std::vector<Assumption> notes_;  ///< Those made while importing, which hold for every run.
  std::vector<std::string> left_over_;
  std::int64_t count_ = 0;
};

}  // namespace dryfit::command
