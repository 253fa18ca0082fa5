#include "measure/profile/scheduled_profiler.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <fmt/format.h>

#include <cstdlib>

#include "base/files.h"
#include "base/text.h"
#include "compat/behaviour.h"
#include "dryfit/error.h"
#include "measure/profile/traces.h"
#include "measure/real_machine.h"
#include "measure/timing.h"

namespace dryfit::profiling {
namespace {

namespace kineto = torch::autograd::profiler;

void open_mark(std::optional<at::RecordFunction>& mark, std::string name) {
  if (mark.emplace(at::RecordScope::USER_SCOPE).isActive()) mark->before(std::move(name));
}

// Kineto logs each start and stop, and calls the lack of a GPU an error. It reads this variable when it first starts.
void prepare_quietly(const torch::profiler::impl::ProfilerConfig& config,
                     const std::set<torch::profiler::impl::ActivityType>& activities) {
  constexpr const char* kLevel = "KINETO_LOG_LEVEL";
  const bool quiet = !at::hasCUDA() && std::getenv(kLevel) == nullptr;
  if (quiet) ::setenv(kLevel, "6", 0);
  kineto::prepareProfiler(config, activities);
  if (quiet) ::unsetenv(kLevel);
}

}  // namespace

ScheduledProfiler::ScheduledProfiler(std::string name, ProfilerArgs args)
    : args_(std::move(args)),
      profile_{.name = std::move(name),
               .schedule = args_.schedule,
               .record_shapes = args_.record_shapes,
               .with_stack = args_.with_stack,
               .with_modules = args_.with_modules},
      activities_{torch::profiler::impl::ActivityType::CPU} {
  if (args_.custom_schedule) args_.schedule = profile_.schedule = std::nullopt;
  if (args_.schedule) validate(*args_.schedule);
  if (args_.log_dir) prepare_folder(*args_.log_dir, "traces");
  if (args_.with_gpu && at::hasCUDA()) activities_.insert(torch::profiler::impl::ActivityType::CUDA);
  if (args_.profile_memory) memory_.emplace();
}

ScheduledStep ScheduledProfiler::plan() const {
  if (args_.custom_schedule) return args_.custom_schedule(step_);
  return args_.schedule ? ScheduledStep{args_.schedule->action(step_), args_.schedule->ends_cycle(step_)}
                        : ScheduledStep();
}

torch::profiler::impl::ProfilerConfig ScheduledProfiler::config() const {
  torch::profiler::impl::ProfilerConfig config(torch::profiler::impl::ProfilerState::KINETO, args_.record_shapes,
                                               args_.profile_memory, args_.with_stack, args_.with_flops);
  if constexpr (!compat::kProfilerListsPythonCalls) config.experimental_config.verbose = args_.with_stack;
  return config;
}

void ScheduledProfiler::check_thread() const {
  if (std::this_thread::get_id() == thread_) return;
  throw UsageError("torch's profiler belongs to one thread. Use `profiler` on the thread that called run.");
}

void ScheduledProfiler::start() {
  running_ = true;
  now_ = plan();
  begin_step();
}

void ScheduledProfiler::step() {
  check_thread();
  if (!running_ || (!args_.schedule && !args_.custom_schedule)) return;
  end_step();
  ++step_;
  const ScheduledStep ended = std::exchange(now_, plan());
  if (state_ == State::recording && (ended.ends_cycle || now_.action != Schedule::Action::record)) end_cycle();
  begin_step();
}

void ScheduledProfiler::enter(Phase phase) {
  check_thread();
  if (state_ != State::recording) return;
  if (phase == Phase::recompute) phase = Phase::backward;
  open_mark(phase_mark_, fmt::format("{}{}", kPhaseMark, phase == Phase::setup ? "other" : to_string(phase)));
}

void ScheduledProfiler::begin_step() {
  const Schedule::Action now = now_.action;
  if (now == Schedule::Action::wait || now == Schedule::Action::done) return;
  if (state_ == State::off) {
    prepare_quietly(config(), activities_);
    state_ = State::prepared;
  }
  if (now != Schedule::Action::record) return;
  if (memory_ && step_ > 0) memory_->stop_searching();
  if (state_ == State::prepared) {
    synchronize_gpus();
    if (memory_) memory_->open_window();
    gpus_.open_window();
    kineto::enableProfiler(config(), activities_);
    state_ = State::recording;
  }
  open_mark(step_mark_, fmt::format("{}{}", kStepMark, step_));
  step_began_seconds_ = read_clock();
}

void ScheduledProfiler::end_step() {
  if (state_ != State::recording) return;
  synchronize_gpus();
  profile_.step_seconds.push_back(read_clock() - step_began_seconds_);
  profile_.recorded_steps.push_back(step_);
  ++steps_in_cycle_;
  phase_mark_.reset();
  step_mark_.reset();
}

void ScheduledProfiler::end_cycle() {
  if (memory_) memory_->close_window();
  gpus_.close_window();
  state_ = State::off;
  steps_in_cycle_ = 0;
  const auto cycle = std::make_shared<RecordedCycle>(RecordedCycle{kineto::disableProfiler()});
  profile_.cycles.push_back(cycle);
  tally_.add(read_events(cycle->result->events()));
  if (args_.log_dir) profile_.traces.push_back(write_trace(*cycle, *args_.log_dir, profile_.name));
  if (args_.on_trace_ready) args_.on_trace_ready({.name = profile_.name, .total_steps = step_, .cycles = {cycle}});
}

void ScheduledProfiler::add_device_figures() {
  profile_.on_gpu = tally_.has_kernels();
  std::optional<c10::Device> gpu = gpus_.busiest();
  if (!gpu && profile_.on_gpu) gpu.emplace(at::kCUDA, at::accelerator::getDeviceIndex());
  profile_.entries = tally_.entries(/*gpu_memory=*/gpu.has_value());
  profile_.machine = describe_device(gpu.value_or(at::kCPU));
  if (memory_) profile_.peak_bytes = gpu ? gpus_.peak_bytes(*gpu) : memory_->host_peak_bytes();
  if (!gpu || profile_.on_gpu) return;
  for (ProfiledOperation& entry : profile_.entries) entry.flops = 0;  // Their rates would be over the launches.
  profile_.assumptions.emplace_back(
      "The GPU was used, but none of its kernels was recorded. The times of operations and phases are only those of "
      "launching them, and FLOPs are left out. Check that kernels were asked for, that torch can load CUPTI, and that "
      "no other profiler holds it.");
}

Profile ScheduledProfiler::finish() {
  if (!args_.schedule) {
    // What follows a loop's last call of step() is no step of its own.
    if (step_ == 0) end_step();
    phase_mark_.reset();
    step_mark_.reset();
    step_ = std::max<std::int64_t>(step_, 1);
    if (steps_in_cycle_ > 0) end_cycle();
    if (profile_.recorded_steps.empty()) {
      throw Error(
          fmt::format("{} ended after {} steps, before its schedule recorded one.", printable(profile_.name), step_));
    }
  } else if (now_.action != Schedule::Action::done) {
    throw Error(fmt::format(
        "{} ended after {} of the {} steps of its schedule. Loop over num_steps, and call profiler.step() after each.",
        printable(profile_.name), step_, args_.schedule->total_steps()));
  }
  profile_.total_steps = step_;
  add_device_figures();
  if (profile_.recorded_steps.front() == 0 && args_.schedule) {
    profile_.assumptions.emplace_back("Step 0 is recorded, with its one-time costs. Give it a wait or a warm-up step.");
  }
  return profile_;
}

void ScheduledProfiler::stop() {
  running_ = false;
  phase_mark_.reset();
  step_mark_.reset();
  memory_.reset();
  const State state = std::exchange(state_, State::off);
  // Kineto can leave its warm-up only by way of a recording.
  if (state == State::prepared) kineto::enableProfiler(config(), activities_);
  if (state != State::off) kineto::disableProfiler();
}

}  // namespace dryfit::profiling
