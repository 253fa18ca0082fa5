#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace dryfit::steps {

/// Decides how far a run is followed: to its end if it can be, else with shortened loops, and at most until the cap.
/// The time decides only when the rest is studied, and never what is concluded.
class Pacer {
 public:
  enum class Order : std::uint8_t {
    go_on,
    study,  ///< Begin to watch which branches the script takes.
    judge,  ///< Call `judge` with what that has shown.
    stop
  };

  explicit Pacer(double cap_seconds) : cap_seconds_(cap_seconds) {}

  /// Asked after each step, and now and then between steps. `seconds` count from the end of the first steps.
  Order next(double seconds, std::int64_t steps, std::optional<double> steps_left);
  /// Whether anything that is due later would be lost by shortening the loops.
  void judge(bool would_lose_something);

  [[nodiscard]] bool is_studying() const { return stage_ != Stage::following; }
  [[nodiscard]] bool shortens() const { return stage_ >= Stage::shortening; }
  /// Time is so short that even loops in which memory grows are shortened.
  [[nodiscard]] bool is_hurried() const { return stage_ == Stage::hurried; }
  /// How long the known loops will take yet, within the cap.
  [[nodiscard]] double seconds_left(double seconds, std::optional<double> steps_left) const;

 private:
  enum class Stage : std::uint8_t { following, studying, shortening, hurried };

  [[nodiscard]] bool is_too_long(double seconds, std::int64_t steps, std::optional<double> steps_left) const;
  void measure(double seconds, std::int64_t steps);

  double cap_seconds_;
  Stage stage_ = Stage::following;
  std::int64_t next_look_ = 0;
  double mark_seconds_ = 0;
  std::int64_t mark_steps_ = 0;
  double seconds_per_step_ = 0;  ///< Lately.
};

/// One line for a terminal.
std::string describe_progress(std::int64_t steps, std::optional<double> steps_left, std::int64_t peak_bytes,
                              double seconds_left);

}  // namespace dryfit::steps
