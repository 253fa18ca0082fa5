#pragma once

#include <sys/types.h>

#include <optional>

#include "device/experiments/trial.h"

// The processes of an experiment. The original forks a judge, which runs no more of the script. It waits for its turn,
// and then forks one trial after another from the same moment.
namespace dryfit::experiments {

class Bench {
 public:
  static constexpr std::size_t kMostExperiments = 64;

  /// What a trial is to do.
  struct Task {
    Variant variant;
    TrialLog* log;
  };

  [[nodiscard]] std::size_t started() const { return judges_.size(); }

  /// Starts experiment number `started()`. Returns a task in each of its trials, and nothing here.
  std::optional<Task> start(const Question& question);

  [[nodiscard]] bool has_answer(std::size_t experiment) const;
  /// Waits for it.
  Answer answer(std::size_t experiment);
  /// Waits until few enough are left, since each holds a copy of this process's memory.
  void make_room();
  void abandon_all();

 private:
  struct Board;

  Task run_judge(const Question& question, std::size_t experiment);

  Board* board_ = nullptr;     ///< Shared with the judges, and never unmapped.
  std::vector<pid_t> judges_;  ///< 0 or less once one has gone.
};

}  // namespace dryfit::experiments
