#pragma once

#include <c10/core/Event.h>

#include <deque>
#include <memory>

#include "dryfit/recording.h"

namespace dryfit {

class RunningProfiler;

/// Measures training steps on the real GPU as they go by. After `steps`, two more run under the profiler.
class RealSteps {
 public:
  explicit RealSteps(std::int64_t steps) : steps_(steps) {}
  RealSteps(const RealSteps&) = delete;
  RealSteps& operator=(const RealSteps&) = delete;
  ~RealSteps();

  void end_step();
  [[nodiscard]] bool is_done() const;
  /// The figures so far, however few steps have run.
  RealRun finish();

 private:
  void read_memory();

  std::int64_t steps_;
  std::int64_t ended_ = 0;
  std::deque<c10::Event> step_ends_;
  std::shared_ptr<RunningProfiler> profiler_;
  RealRun run_;
};

}  // namespace dryfit
