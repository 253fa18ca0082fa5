#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

namespace dryfit::steps {

/// A running loop whose length is known: one over a range, or a pass through a data loader.
struct Loop {
  virtual ~Loop() = default;
  /// The rounds that have yet to begin. No value once it is over.
  virtual std::optional<std::int64_t> left() = 0;
  /// Leaves out the next rounds. A loader can only leave out all that are left.
  virtual void leave_out(std::int64_t rounds) = 0;

  std::uint64_t place = 0;  ///< The same for each time that the code comes to it.
  std::int64_t length = 0;
  std::optional<std::int64_t> first_number;  ///< Of a range.
};

enum class Shortening : std::uint8_t {
  passes,  ///< Between steps, ranges are left alone: a loop that decodes needs all its rounds.
  loops,
  hurried  ///< A range goes straight to its last rounds, and so does a short one.
};

/// Knows how much of a run is left, from its loops, and shortens them.
class Loops {
 public:
  /// So much of a run.
  struct Span {
    double steps = 0;
    double seconds = 0;
  };

  /// `now` includes what has been left out.
  void add(std::shared_ptr<Loop> loop, const Span& now);
  /// Forgets the loops that are over. No value if no loop is known to make steps.
  std::optional<double> steps_left(const Span& now);
  /// Whether any loop is long enough.
  [[nodiscard]] bool can_shorten(const Span& now);
  /// Shortens one that has run a few rounds since it last did, and returns what that leaves out.
  std::optional<Span> shorten(const Span& now, Shortening how);
  /// False if the script may have made up for a shortened pass with another, as one that counts its own steps does.
  [[nodiscard]] bool knows_what_was_left_out() const { return knows_what_was_left_out_; }

 private:
  struct Running {
    std::shared_ptr<Loop> loop;
    Span start;
    std::int64_t left = 0;
    std::int64_t left_at_last_cut = 0;
    double last_moved_step = 0;
    std::optional<Span> round;  ///< Fixed when it is first shortened.

    [[nodiscard]] std::int64_t begun() const { return loop->length - left; }
  };

  /// A loop that has moved within a step counts for that step.
  void update(const Span& now, bool is_within_step = true);
  [[nodiscard]] bool is_long(const Running& running, const Span& now, Shortening how) const;
  /// How many rounds have begun, of the ranges that were running at this step and still are.
  [[nodiscard]] std::int64_t rounds_of_ranges(double before_step) const;
  Span round_of(Running& running, const Span& now);

  std::vector<Running> running_;                    ///< Outermost first.
  std::unordered_map<std::uint64_t, Span> rounds_;  ///< By place, where many were seen.
  struct Cut {
    std::uint64_t place = 0;
    double first_step = 0;
    std::int64_t rounds_around = 0;
  };
  std::optional<Cut> last_cut_pass_;
  bool knows_what_was_left_out_ = true;
};

/// How many rounds of a range to leave out, so that the next ones lead through a round number, or through its end.
/// Scripts schedule things at such numbers. There are at most about `stops` of them.
std::int64_t rounds_to_next_stop(std::int64_t first_number, std::int64_t length, std::int64_t left, double stops);

}  // namespace dryfit::steps
