#pragma once

#include <ATen/record_function.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <optional>
#include <thread>

#include "dryfit/timeable.h"
#include "measure/profile/gpu_watch.h"
#include "measure/profile/memory_watch.h"
#include "measure/profile/tally.h"

namespace dryfit::profiling {

/// Turns Kineto on and off as the schedule says, and gathers what it records.
class ScheduledProfiler final : public RunningProfiler {
 public:
  ScheduledProfiler(std::string name, ProfilerArgs args);

  /// Begins step 0.
  void start();
  void step() override;
  void enter(Phase phase) override;
  [[nodiscard]] std::int64_t step_num() const override { return step_; }
  Profile finish() override;
  void stop() override;

 private:
  enum class State : std::uint8_t { off, prepared, recording };

  [[nodiscard]] ScheduledStep plan() const;
  [[nodiscard]] torch::profiler::impl::ProfilerConfig config() const;
  void check_thread() const;
  void begin_step();
  void end_step();
  void end_cycle();
  void add_device_figures();

  ProfilerArgs args_;
  Profile profile_;
  Tally tally_;
  std::optional<MemoryWatch> memory_;
  GpuWatch gpus_{args_.profile_memory};
  std::set<torch::profiler::impl::ActivityType> activities_;
  std::thread::id thread_ = std::this_thread::get_id();
  ScheduledStep now_;
  State state_ = State::off;
  bool running_ = false;
  std::int64_t step_ = 0;
  std::int64_t steps_in_cycle_ = 0;
  double step_began_seconds_ = 0;
  std::optional<at::RecordFunction> step_mark_;
  std::optional<at::RecordFunction> phase_mark_;
};

}  // namespace dryfit::profiling
