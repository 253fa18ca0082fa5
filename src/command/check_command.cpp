// `dryfit check -- COMMAND`. dryfit/_agent/checked.py is the other side.

#include <fmt/format.h>

#include "base/json.h"
#include "command/command.h"
#include "dryfit/check.h"
#include "dryfit/error.h"
#include "dryfit/run.h"
#include "sandbox/system.h"

namespace dryfit {
namespace {

/// That of the process that reserved the most.
std::optional<RealRun> read_real_run(const std::filesystem::path& folder) {
  std::optional<RealRun> worst;
  for (const std::filesystem::path& file : sandbox::entries_of(folder)) {
    if (file.extension() != ".recording") continue;
    const std::optional<RealRun> run = Recording::load(file).real_run;
    if (run && (!worst || run->peak_reserved_bytes > worst->peak_reserved_bytes)) worst = run;
  }
  return worst;
}

}  // namespace

Estimate check_command(const std::vector<std::string>& command, const RunOptions& options) {
  if (options.device.allocator) {
    throw UsageError("The real GPU takes its allocator's settings from PYTORCH_ALLOC_CONF. Set that, for both.");
  }
  machine_gpu();
  RunOptions twin = options;
  twin.length = RunLength::exact_steps;
  const RunResult predicted = run(command, twin);
  auto recording = std::make_shared<Recording>(*predicted.estimate.recording);
  const command::Outcome outcome = command::execute(
      {.words = command,
       .network = options.network,
       .module = "dryfit._agent.checked",
       .settings = {{"steps", options.steps}},
       .read_files = [&](const std::filesystem::path& folder) { recording->real_run = read_real_run(folder); }});
  if (outcome.interrupted) throw Interrupted();
  if (!recording->real_run) {
    throw Error(
        fmt::format("The command ended with status {}, and had not used the real GPU. See that it trains there "
                    "without dryfit.{}",
                    outcome.status, command::about_refused_connection(outcome.outside)));
  }
  // It is meant for a script that starts its own ranks, as with mp.spawn.
  if (std::ssize(outcome.results) < options.device.job.world_size) {
    throw UsageError(fmt::format(
        "--world-size starts no real ranks, and {} trained. Check the launch line itself: dryfit check -- torchrun ...",
        outcome.results.size()));
  }
  recording->files = outcome.files;  // Those of the real run, which may hold real checkpoints.
  recording->outside = outcome.outside;
  if (outcome.status != 0)
    recording->real_run->failure = fmt::format("The real run failed with status {}.", outcome.status);
  return summarize(std::move(recording));
}

}  // namespace dryfit
