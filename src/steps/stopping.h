#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

// When a script is stopped, and when a command is over.
namespace dryfit::steps {

struct Limit {
  std::optional<std::int64_t> steps;  ///< No value: the script runs to its end.
  bool waits_for_every_optimizer = false;
};

/// What `should_stop` may ask. Each takes time, so it is asked only if it decides.
struct Questions {
  std::function<bool()> is_an_optimizer_behind;  ///< It has not had two turns.
  std::function<bool()> looks_further;
};

/// Asked before an update that belongs to this step.
bool should_stop(std::int64_t step, const Limit& limit, const Questions& questions);

/// Notices a loop that waits for a made-up value to change, which it never will.
class SpinWatch {
 public:
  /// Counts a value that was read. True when it is time to `look`.
  bool count_value() { return ++values_ % kValuesBetweenLooks == 0; }
  /// `loop` tells apart the loops that have no end of their own. True once one has spun for too long within a step.
  bool look(const std::string& loop, std::int64_t step, bool is_patient);

 private:
  static constexpr std::int64_t kValuesBetweenLooks = 1000;

  std::int64_t values_ = 0;
  std::pair<std::string, std::int64_t> suspect_;
  std::int64_t looks_ = 0;
};

/// Ends a command in stages, each of which gives its processes some time.
class Ending {
 public:
  using Duration = std::chrono::steady_clock::duration;

  struct Processes {
    bool any = false;
    bool any_uses_the_gpu = false;
    bool any_has_used_it = false;  ///< Also one that is gone.
  };
  struct Action {
    int signal = 0;  ///< To send to them all, unless it is 0.
    bool is_over = false;
  };

  /// dryfit itself was asked to end. A terminal has sent its signal to every process already.
  void interrupt(int signal, bool came_from_terminal);
  /// Asked again and again, from when the command's first process has ended or dryfit was interrupted.
  Action next(Duration now, const Processes& processes);

 private:
  enum class Stage : std::uint8_t { waiting_for_work, pausing, passed_on, asked_for_results, terminated };

  Action enter(Stage stage, Duration now, int signal);

  Stage stage_ = Stage::waiting_for_work;
  std::optional<Duration> since_;
  std::optional<int> to_pass_on_;
};

}  // namespace dryfit::steps
