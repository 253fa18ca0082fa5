#pragma once

#include <cmath>
#include <optional>
#include <span>

#include "core/timing/clock.h"
#include "steps/loops.h"
#include "steps/run_log.h"
#include "steps/thinning.h"

namespace dryfit::device {

/// Keeps the open virtual GPU's account of a script's whole run: its clock, its Course, and a Recording that stays
/// small however long the run is.
class Chronicle {
 public:
  /// The Recording stays complete up to `whole_events`.
  explicit Chronicle(std::size_t whole_events);

  /// Returns how often this place has called since the last step, if it was the first to, and else 0.
  std::int64_t begin_model_call(std::uint64_t place, bool trains);
  void begin_saving();
  void begin_backward();
  void end_step(bool extends_last, std::int64_t samples, std::int64_t tokens);
  /// Puts the Course in the Recording. `look_ahead` is given for a script that was followed.
  void finish(bool has_ended, bool is_length_known, std::optional<LookAhead> look_ahead);

  void note_skip(bool is_resized);
  /// The running step is worth keeping.
  void note_novelty() { has_novelty_ = true; }

  /// Plays the events up to `end` on the run's clock, and returns them.
  std::span<const Event> catch_up(std::optional<std::size_t> end = {});
  [[nodiscard]] double seconds() const { return clock_ ? clock_->seconds() : 0; }
  double host_seconds_of(Index signature) { return clock_ ? clock_->time_of(signature).host_seconds : 0; }

  void add_loop(std::shared_ptr<steps::Loop> loop);
  bool can_shorten() { return loops_.can_shorten(now()); }
  /// Leaves out a part of a loop, if one is ready for that.
  void shorten(steps::Shortening how);

  [[nodiscard]] std::int64_t step_count() const { return steps_; }
  [[nodiscard]] std::int64_t omitted_steps() const { return std::llround(omitted_steps_); }
  [[nodiscard]] bool has_shortened() const { return has_shortened_; }
  [[nodiscard]] std::optional<double> steps_left() const { return steps_left_; }
  [[nodiscard]] bool is_before_last_step() const { return steps_left_ && *steps_left_ > 0.5 && *steps_left_ < 1.5; }
  [[nodiscard]] std::int64_t peak_bytes() const { return peak_bytes_; }
  /// How much can be allocated without a new peak.
  [[nodiscard]] std::int64_t room_bytes() const;
  /// Whether memory has lately grown fast enough to matter in the rest of the run.
  [[nodiscard]] bool grows() const;
  /// The last step that needed notably more, beyond what it kept, than all before it.
  [[nodiscard]] std::int64_t last_larger_step() const { return last_larger_step_; }

  std::int64_t first_serial_of_backward = 0;
  std::uint64_t first_node_of_backward = 0;

 private:
  /// Calls from one place, with no step between them.
  struct Rounds {
    std::uint64_t place = 0;
    std::int64_t count = 0;
    std::int64_t cuts = 0;
    std::int64_t first_bytes = 0;
    std::int64_t last_bytes = 0;
  };

  [[nodiscard]] steps::Loops::Span now() const;
  steps::RunLog::Reading read();
  void cut(steps::Thinner::Keep keep, bool extends_last);
  [[nodiscard]] bool has_room_for_events() const;
  void end_rounds();

  std::size_t whole_events_;
  std::optional<Clock> clock_;  ///< No value if the card's data sheet lacks a rate.
  std::size_t timed_events_ = 0;
  steps::RunLog log_;
  steps::Thinner thinner_;
  steps::Loops loops_;
  std::int64_t steps_ = 0;
  double omitted_steps_ = 0;
  bool has_shortened_ = false;
  std::optional<double> steps_left_;
  steps::RunLog::Reading stretch_;  ///< The most since the last cut.
  std::int64_t peak_bytes_ = 0;
  std::int64_t most_working_bytes_ = 0;
  std::int64_t last_larger_step_ = 0;
  std::vector<std::pair<std::int64_t, std::int64_t>> kept_bytes_;  ///< By step, at widening intervals.
  bool has_skipped_ = false;                                       ///< In the running step.
  bool has_ever_skipped_ = false;
  bool has_novelty_ = false;
  Rounds rounds_;
  std::optional<LoaderPass> growing_rounds_;  ///< Those that added the most.
};

}  // namespace dryfit::device
