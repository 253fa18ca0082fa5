#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dryfit/options.h"
#include "dryfit/profile.h"
#include "dryfit/recording.h"

namespace dryfit {

class Workload;

/// What the profiler does in one step.
struct ScheduledStep {
  Schedule::Action action = Schedule::Action::record;
  bool ends_cycle = false;
};

struct ProfilerArgs {
  std::optional<Schedule> schedule;              ///< Without one, the whole run is recorded.
  std::optional<std::filesystem::path> log_dir;  ///< Gets one gzipped trace for each cycle.
  bool record_shapes = true;                     ///< FLOPs need them too.
  bool profile_memory = true;
  bool with_stack = false;
  bool with_modules = false;
  bool with_gpu = true;     ///< Whether to record kernels, if there is a GPU.
  bool with_flops = false;  ///< Whether torch's own views get its own count. dryfit's needs only shapes.
  /// Replaces `schedule`, as a torch.profiler.schedule does. The run may then end at any step.
  std::function<ScheduledStep(std::int64_t step)> custom_schedule;
  /// Called after each cycle, with a profile that holds only that cycle's events and the count of steps.
  std::function<void(const Profile& cycle)> on_trace_ready;
};

/// Writes all cycles as one trace, and replaces the file if it exists. A profile that was loaded has none.
void export_chrome_trace(const Profile& profile, const std::filesystem::path& path);

/// What a running Timeable talks to. Use it on the thread that `run` was called on.
class Profiler : public std::enable_shared_from_this<Profiler> {
 public:
  virtual ~Profiler() = default;

  /// Ends a step. Steps beyond the schedule run unrecorded.
  virtual void step() = 0;
  /// Names the phase until the next call or step. Backward, and Python's optimizers, are recognised without it.
  virtual void enter(Phase phase) = 0;
  [[nodiscard]] virtual std::int64_t step_num() const = 0;
};

/// A profiler for a loop that is not inside a Timeable.
class RunningProfiler : public Profiler {
 public:
  /// Throws if the schedule has not run out.
  virtual Profile finish() = 0;
  /// Leaves torch as it was, in whatever state the run ended. It must be called last.
  // NOLINTNEXTLINE(bugprone-virtual-near-miss): it is not `step` misspelt.
  virtual void stop() = 0;
};

/// Begins step 0.
std::shared_ptr<RunningProfiler> start_profiler(std::string name, ProfilerArgs args);

/// Something to run under PyTorch's profiler.
class Timeable {
 public:
  explicit Timeable(double param_scale = 1);
  virtual ~Timeable() = default;

  /// Runs before the first step. Its memory is counted, and its time is not.
  virtual void set_up() {}
  virtual void run(Profiler& profiler) = 0;
  /// Runs last, also after a failure.
  virtual void tear_down() {}

  [[nodiscard]] virtual ProfilerArgs get_profiler_args(const std::optional<std::filesystem::path>& log_dir,
                                                       bool record_shapes, bool profile_memory, bool with_stack) const;

  Profile time(const std::optional<std::filesystem::path>& log_dir = std::nullopt, bool record_shapes = true,
               bool profile_memory = true, bool with_stack = false, bool with_modules = false);

  [[nodiscard]] double param_scale() const { return param_scale_; }
  /// A default size times `param_scale`, rounded up.
  [[nodiscard]] std::int64_t scaled(std::int64_t size) const;

  std::string name;                      ///< In the report and the traces. By default, the class's.
  std::vector<std::string> assumptions;  ///< For the report.

 private:
  double param_scale_;
};

/// A training loop, whose `run` does `num_steps()` steps and calls `profiler.step()` after each.
class TrainingTimeable : public Timeable {
 public:
  explicit TrainingTimeable(double param_scale = 1, Schedule schedule = {});

  [[nodiscard]] ProfilerArgs get_profiler_args(const std::optional<std::filesystem::path>& log_dir, bool record_shapes,
                                               bool profile_memory, bool with_stack) const override;
  [[nodiscard]] std::int64_t num_steps() const { return schedule.total_steps(); }

  Schedule schedule;
};

using TimeableFactory = std::function<std::shared_ptr<Timeable>(double param_scale)>;

/// The options of `dryfit profile`.
struct ProfileOptions {
  std::optional<std::int64_t> wait;  ///< These four replace the timeable's own.
  std::optional<std::int64_t> warmup;
  std::optional<std::int64_t> active;
  std::optional<std::int64_t> repeat;
  double param_scale = 1;
  std::optional<std::filesystem::path> log_dir;
  bool record_shapes = true;
  bool profile_memory = true;
  bool with_stack = false;
  bool with_modules = false;
  std::string device = "cpu";  ///< This and `step` are for a MODEL. A timeable decides them itself.
  Options step;
};

/// A name that is taken, by a timeable or a built-in model, is refused.
void register_timeable(const std::string& name, TimeableFactory factory);
template <typename Subclass>
void register_timeable(const std::string& name) {
  register_timeable(name, [](double param_scale) { return std::make_shared<Subclass>(param_scale); });
}
std::vector<std::string> list_timeables();

/// Times a registered timeable, FILE.py:CLASS, or the training step of any MODEL.
Profile time_timeable(std::string_view name, const ProfileOptions& options = {});
Profile time_timeable(const std::shared_ptr<const Workload>& workload, const ProfileOptions& options = {});

struct TimedOutcome {
  std::string name;
  std::optional<Profile> profile;
  std::string error;  ///< Why there is no profile.
};

/// Times every registered timeable, or the built-in models where there is none. One that fails does not stop the rest.
std::vector<TimedOutcome> time_all_timeables(const ProfileOptions& options = {});

/// What a language that drives LibTorch, such as Python, adds to profiling.
struct ProfileFrontend {
  /// Runs the file of FILE.py or FILE.py:NAME, which may register timeables. Returns what NAME is, if anything.
  std::function<std::pair<TimeableFactory, std::shared_ptr<const Workload>>(const std::string& spec)> load;
  /// Has its modules mark their calls, as a Scope does, or stops that.
  std::function<void(bool marking)> mark_modules;
};

ProfileFrontend& profile_frontend();

}  // namespace dryfit
