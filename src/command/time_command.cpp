// `dryfit profile -- COMMAND`. dryfit/_agent/profiled.py is the other side.

#include "dryfit/time_command.h"

#include <fmt/format.h>

#include <numeric>

#include "base/files.h"
#include "base/json.h"
#include "base/text.h"
#include "command/command.h"
#include "sandbox/system.h"

namespace dryfit {
namespace {

namespace fs = std::filesystem;

/// What the processes that trained left behind.
struct ProfiledProcesses {
  std::vector<Profile> profiles;
  std::size_t count = 0;
  std::int64_t most_steps = 0;  ///< Of those that ended before the schedule did.
};

std::string profiler_settings(const TimeCommandOptions& options) {
  const auto [wait, warmup, active, repeat] = options.schedule;
  return dump_json({{"schedule", {wait, warmup, active, repeat}},
                    {"with_traces", options.log_dir.has_value()},
                    {"switches",
                     {{"record_shapes", options.record_shapes},
                      {"profile_memory", options.profile_memory},
                      {"with_stack", options.with_stack},
                      {"with_modules", options.with_modules}}}});
}

ProfiledProcesses read_profiles(const fs::path& folder, const TimeCommandOptions& options) {
  ProfiledProcesses processes;
  for (const fs::path& file : launch::entries_of(folder)) {
    if (file.extension() == ".working") ++processes.count;
    if (file.extension() == ".end") {
      processes.most_steps = std::max(processes.most_steps, read_json(file).at("steps").get<std::int64_t>());
    }
    if (file.extension() != ".profile") continue;
    for (std::string& trace : processes.profiles.emplace_back(Profile::load(file)).traces) {
      const fs::path name = fs::path(trace).filename();
      trace = options.log_dir.value() / name;
      write_file(trace, read_file(folder / "traces" / name), /*overwrite=*/false);
    }
  }
  return processes;
}

[[noreturn]] void fail_without_profile(const ProfiledProcesses& processes, const launch::Outcome& outcome,
                                       const Schedule& schedule) {
  if (outcome.interrupted) throw Interrupted();
  std::string message =
      fmt::format("The command {} after {} of the {} steps of the schedule.",
                  outcome.status == 0 ? "ended" : fmt::format("failed with status {}", outcome.status),
                  processes.most_steps, schedule.total_steps());
  if (outcome.status == 0) {
    message += processes.most_steps == 0 ? " A step is a backward pass and then an update of the weights."
                                         : " Let it train for longer, or lower --wait, --active or --repeat.";
  }
  if (!outcome.files.scratch_folder.empty()) {
    message += fmt::format(" The files that were not delivered are in {}.", printable(outcome.files.scratch_folder));
  }
  throw Error(message);
}

}  // namespace

Profile time_command(const std::vector<std::string>& command, const TimeCommandOptions& options) {
  validate(options.schedule);
  if (options.schedule.warmup == 0) {
    throw UsageError("A command needs a warm-up step, in which the profiler starts. Give --warmup 1 or more.");
  }
  if (options.log_dir) prepare_folder(*options.log_dir, "traces");
  ProfiledProcesses processes;
  const launch::Outcome outcome =
      launch::execute({.words = command,
                       .files = options.files,
                       .module = "dryfit._agent.profiled",
                       .settings = profiler_settings(options),
                       .read_results = [&](const fs::path& folder) { processes = read_profiles(folder, options); }});
  if (processes.profiles.empty() || outcome.interrupted) fail_without_profile(processes, outcome, options.schedule);
  Profile profile = std::ranges::max(processes.profiles, {}, [](const Profile& each) {
    return std::reduce(each.step_seconds.begin(), each.step_seconds.end());
  });
  std::vector<std::string>& notes = profile.assumptions;
  notes.emplace_back("A step is all that happens from one update of the weights to the next.");
  if (processes.count > 1) {
    notes.push_back(fmt::format("{} processes trained, and {} finished the schedule. This is the slowest of those, {}.",
                                processes.count, processes.profiles.size(), profile.name));
  }
  if (outcome.status != 0) notes.push_back(fmt::format("The command failed with status {}.", outcome.status));
  for (const Assumption& note : outcome.notes) notes.push_back(note.text);
  profile.name = join(command, " ");
  profile.files = outcome.files;
  return profile;
}

}  // namespace dryfit
