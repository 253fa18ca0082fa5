#include "dryfit/run.h"

#include <fmt/format.h>

#include "base/text.h"
#include "dryfit/error.h"
#include "dryfit/frontend.h"
#include "plan/trial.h"

namespace dryfit {
namespace {

ScriptRunner& script_runner() {
  static auto* const runner = new ScriptRunner();  // It may hold objects of an interpreter that has already gone.
  return *runner;
}

void describe_end(Recording& recording, ScriptEnd end, std::int64_t failures) {
  const std::size_t steps = recording.steps.size();
  recording.settings.emplace_back("steps", std::to_string(steps));
  const auto assume = [&](std::string text) { recording.assumptions.push_back({std::move(text)}); };
  const auto warn = [&](std::string text) {
    recording.assumptions.push_back({.text = std::move(text), .warns = true});
  };
  auto& failure = recording.out_of_memory;
  const bool went_on = end == ScriptEnd::finished || end == ScriptEnd::stopped;
  if (failure && failure->raised && went_on) {
    warn(fmt::format(
        "The script ran out of memory {} at {}, caught the error and went on. The figures leave out what that work "
        "needed.",
        failures > 1 ? fmt::format("{} times, last", failures) : "once", recording.source_text(failure->source)));
    // It fits only if a step was completed after the last failure.
    if (steps > 0 && recording.steps.back().end > failure->event) failure.reset();
  }
  recording.cut_short = !went_on;
  if (end == ScriptEnd::stopped) {
    assume(
        "Later steps, and what the script does after them, such as validation, need no more. --steps all runs it all.");
  }
  if (steps == 1) {
    warn(kOnlyOneStep);
    assume("The step's time and FLOPs include all that came before it, such as moving the model to the GPU.");
  } else if (steps > 1) {
    assume("A step is all the GPU's work from one update to the next.");
  }
}

}  // namespace

void set_script_runner(ScriptRunner runner) { script_runner() = std::move(runner); }

RunResult run(const std::vector<std::string>& command, const RunOptions& options) {
  if (command.empty() || (command[0] == "-m" && command.size() < 2)) {
    throw UsageError("Name a script: dryfit run [OPTIONS] SCRIPT [ARGS], or dryfit run [OPTIONS] -m MODULE [ARGS].");
  }
  if (options.steps && *options.steps < 1)
    throw UsageError(fmt::format("--steps must be 1 or more, or all, but is {}.", *options.steps));
  if (!script_runner())
    throw UsageError("Running a script needs Python, and this program has none. Use the dryfit command.");
  const VirtualGpu gpu(options.device);
  const ScriptOutcome outcome = script_runner()(command, options);
  const std::shared_ptr<Recording> recording = gpu.recording();
  recording->title = join(command, " ");
  describe_end(*recording, outcome.end, gpu.stats().num_ooms);
  return {outcome.status, summarize(recording)};
}

}  // namespace dryfit
