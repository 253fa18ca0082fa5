#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dryfit/recording.h"

namespace dryfit {

struct RecordedCycle;

/// Waits once, then repeats warm-up and recording. By default: . . w R R R w R R R
struct Schedule {
  enum class Action : std::uint8_t { wait, warm_up, record, done };

  std::int64_t wait = 2;
  std::int64_t warmup = 1;
  std::int64_t active = 3;
  std::int64_t repeat = 2;

  [[nodiscard]] std::int64_t total_steps() const { return wait + ((warmup + active) * repeat); }
  [[nodiscard]] Action action(std::int64_t step) const;
  /// Whether a cycle's recording ends with this step.
  [[nodiscard]] bool ends_cycle(std::int64_t step) const;
};

/// Throws UsageError for a count out of range.
void validate(const Schedule& schedule);

/// The calls of one operation that agree in the fields that are filled in. Figures add up over all recorded steps.
struct ProfiledOperation {
  std::string name;
  std::string phase;  ///< forward, backward, optimizer or other; empty where it ran in several.
  std::string shapes;
  std::string module;    ///< In backward, the module whose forward work is being differentiated.
  std::string function;  ///< The innermost Python function outside torch.
  std::int64_t calls = 0;
  double self_seconds = 0;  ///< On the host, without the operations that it called.
  double total_seconds = 0;
  double device_seconds = 0;         ///< Of the GPU kernels that it launched itself.
  std::int64_t allocated_bytes = 0;  ///< By itself, whether or not it freed them again.
  std::int64_t freed_bytes = 0;
  double flops = 0;

  /// 0 where it has no FLOPs.
  [[nodiscard]] double flops_per_second() const;
};

/// Of the mean recorded step.
struct PhaseSeconds {
  double forward = 0;
  double backward = 0;
  double optimizer = 0;
  double other = 0;  ///< The rest of the step: Python, loading data, the profiler itself.
};

struct Profile {
  std::string name;
  std::string machine;
  std::optional<Schedule> schedule;  ///< None where the whole run is one step, or a function chose the steps.
  bool on_gpu = false;               ///< GPU kernels ran, so times and memory are the GPU's.
  bool record_shapes = false;
  bool with_stack = false;
  bool with_modules = false;
  std::int64_t total_steps = 0;
  std::vector<std::int64_t> recorded_steps;
  std::vector<double> step_seconds;        ///< One for each recorded step.
  std::optional<std::int64_t> peak_bytes;  ///< During the recorded steps, with what was allocated before them.
  std::vector<ProfiledOperation> entries;  ///< As finely divided as was recorded.
  std::vector<std::string> traces;
  std::vector<std::string> assumptions;
  std::string group_by = "name";                       ///< What its reports use where they are given none.
  std::vector<std::shared_ptr<RecordedCycle>> cycles;  ///< For `export_chrome_trace`. They are not saved.
  std::optional<FileOutcome> files;                    ///< Only of a command.
  std::vector<KeptIn> outside;

  /// Most self time first. `group_by` is "name", or what to tell apart as well: "phase", "shape", "module" or "stack".
  [[nodiscard]] std::vector<ProfiledOperation> operations(std::string_view group_by = "name") const;
  [[nodiscard]] PhaseSeconds phase_seconds() const;
  /// An operation's self time on whatever did the work.
  [[nodiscard]] double cost(const ProfiledOperation& operation) const {
    return on_gpu ? operation.device_seconds : operation.self_seconds;
  }

  void save(const std::filesystem::path& path, bool force = false) const;
  static Profile load(const std::filesystem::path& path);
};

/// Throws UsageError for an unknown grouping.
void validate_grouping(std::string_view group_by);

std::string to_text(const Profile& profile, std::string_view group_by = "", std::int64_t top = 20);
std::string to_json(const Profile& profile, std::string_view group_by = "");

}  // namespace dryfit
