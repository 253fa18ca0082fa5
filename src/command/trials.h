#pragma once

#include <optional>

#include "command/running.h"

namespace dryfit::launch {

/// Runs one launch line after another in a process that has imported their libraries, and forks for each. Every run
/// finds the user's files as they were. dryfit/_agent/trials.py is the other side.
class Trials {
 public:
  struct Result {
    RunResult run;
    std::string output;  ///< What the command printed.
  };

  Result run(const std::vector<std::string>& words, const RunOptions& options);

 private:
  void start(const std::vector<std::string>& words, const RunOptions& options);
  void wait_for(const char* name);
  void plan_clean_up();

  std::optional<Running> server_;
  Changes at_start_;
  std::vector<Assumption> notes_;  ///< Those made while importing, which hold for every run.
  std::vector<std::string> left_over_;
};

}  // namespace dryfit::launch
