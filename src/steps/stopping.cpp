#include "steps/stopping.h"

#include <csignal>

namespace dryfit::steps {

bool should_stop(std::int64_t step, const Limit& limit, const Questions& questions) {
  constexpr std::int64_t kMostStepsWaited = 32;
  if (!limit.steps || step <= *limit.steps) return false;
  if (limit.waits_for_every_optimizer && step <= kMostStepsWaited && questions.is_an_optimizer_behind()) return false;
  return !questions.looks_further();
}

bool SpinWatch::look(const std::string& loop, std::int64_t step, bool is_patient) {
  constexpr std::int64_t kLooks = 5;
  constexpr std::int64_t kPatientLooks = 50;
  looks_ = suspect_ == std::pair(loop, step) ? looks_ + 1 : 1;
  suspect_ = {loop, step};
  return looks_ >= (is_patient ? kPatientLooks : kLooks);
}

void Ending::interrupt(int signal, bool came_from_terminal) { to_pass_on_ = came_from_terminal ? 0 : signal; }

Ending::Action Ending::enter(Stage stage, Duration now, int signal) {
  stage_ = stage;
  since_ = now;
  return {.signal = signal};
}

Ending::Action Ending::next(Duration now, const Processes& processes) {
  using namespace std::chrono_literals;
  if (!processes.any) return {.is_over = true};
  if (!since_) since_ = now;
  const Duration waited = now - *since_;
  switch (stage_) {
    case Stage::waiting_for_work:
      if (to_pass_on_) return enter(Stage::pausing, now, 0);
      // Work in the background may still be importing torch. A server, say, is not worth waiting for.
      if (processes.any_uses_the_gpu || (!processes.any_has_used_it && waited < 30s)) return {};
      return enter(Stage::terminated, now, SIGTERM);
    case Stage::pausing:  // The signal may have gone to all of them already.
      return waited < 250ms ? Action() : enter(Stage::passed_on, now, to_pass_on_.value_or(0));
    case Stage::passed_on:  // Python processes leave their results at this signal, whatever the script handles.
      return waited < 3s ? Action() : enter(Stage::asked_for_results, now, SIGRTMAX);
    case Stage::asked_for_results:
      return waited < 30s ? Action() : enter(Stage::terminated, now, SIGTERM);
    default:
      return {.is_over = waited >= 2s};
  }
}

}  // namespace dryfit::steps
