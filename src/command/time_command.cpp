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

Json profiler_settings(const TimeCommandOptions& options) {
  const auto [wait, warmup, active, repeat] = options.schedule;
  return {{"schedule", {wait, warmup, active, repeat}},
          {"with_traces", options.log_dir.has_value()},
          {"switches",
           {{"record_shapes", options.record_shapes},
            {"profile_memory", options.profile_memory},
            {"with_stack", options.with_stack},
            {"with_modules", options.with_modules}}}};
}

std::vector<Profile> read_profiles(const fs::path& folder, const TimeCommandOptions& options) {
  std::vector<Profile> profiles;
  for (const fs::path& file : sandbox::entries_of(folder)) {
    if (file.extension() != ".profile") continue;
    for (std::string& trace : profiles.emplace_back(Profile::load(file)).traces) {
      const fs::path name = fs::path(trace).filename();
      trace = options.log_dir.value() / name;
      write_file(trace, read_file(folder / "traces" / name), /*overwrite=*/false);
    }
  }
  return profiles;
}

[[noreturn]] void fail_without_profile(const command::Outcome& outcome, const Schedule& schedule) {
  std::int64_t most_steps = 0;
  for (const command::ProcessResult& result : outcome.results) {
    if (result.fields.contains("steps")) most_steps = std::max(most_steps, result.fields["steps"].get<std::int64_t>());
  }
  if (outcome.interrupted) throw Interrupted();
  std::string message =
      fmt::format("The command {} after {} of the {} steps of the schedule.",
                  outcome.status == 0 ? "ended" : fmt::format("failed with status {}", outcome.status), most_steps,
                  schedule.total_steps());
  if (outcome.status == 0) {
    message += most_steps == 0 ? " A step is a backward pass and then an update of the weights."
                               : " Let it train for longer, or lower --wait, --active or --repeat.";
  }
  if (!outcome.files.scratch_folder.empty()) {
    message += fmt::format(" Its files are in {}.", printable(outcome.files.scratch_folder));
  }
  throw Error(message + command::about_refused_connection(outcome.outside));
}

}  // namespace

Profile time_command(const std::vector<std::string>& command, const TimeCommandOptions& options) {
  validate(options.schedule);
  if (options.schedule.warmup == 0) {
    throw UsageError("A command needs a warm-up step, in which the profiler starts. Give --warmup 1 or more.");
  }
  if (options.log_dir) prepare_folder(*options.log_dir, "traces");
  std::vector<Profile> profiles;
  const command::Outcome outcome =
      command::execute({.words = command,
                        .network = options.network,
                        .module = "dryfit._agent.profiled",
                        .settings = profiler_settings(options),
                        .read_files = [&](const fs::path& folder) { profiles = read_profiles(folder, options); }});
  if (profiles.empty() || outcome.interrupted) fail_without_profile(outcome, options.schedule);
  Profile profile = std::ranges::max(profiles, {}, [](const Profile& each) {
    return std::reduce(each.step_seconds.begin(), each.step_seconds.end());
  });
  std::vector<std::string>& notes = profile.assumptions;
  notes.emplace_back("A step is all that happens from one update of the weights to the next.");
  if (outcome.results.size() > 1) {
    notes.push_back(fmt::format("{} processes trained, and {} finished the schedule. This is the slowest of those, {}.",
                                outcome.results.size(), profiles.size(), profile.name));
  }
  if (outcome.status != 0) notes.push_back(fmt::format("The command failed with status {}.", outcome.status));
  for (const Assumption& note : outcome.notes) notes.push_back(note.text);
  profile.name = command::title_of(command);
  profile.files = outcome.files;
  profile.outside = outcome.outside;
  return profile;
}

}  // namespace dryfit
