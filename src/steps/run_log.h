#pragma once

#include <cstdint>
#include <unordered_map>

#include "dryfit/recording.h"

namespace dryfit::steps {

/// Writes a run's Course as it goes, in bounded memory.
class RunLog {
 public:
  /// The run's clock, and the most memory since the last reading.
  struct Reading {
    double seconds = 0;
    std::int64_t allocated_bytes = 0;
    std::int64_t reserved_bytes = 0;
  };

  /// What a model's call from this place in the code is a part of.
  Activity activity_of(std::uint64_t place, bool trains);
  /// The reading belongs to the activity that ends here.
  void enter(Activity activity, const Reading& reading);
  void note(const Reading& reading);
  /// Keeps the running step out of the means.
  void set_aside() { is_aside_ = true; }
  /// Gives `step` its number and its time. With `extends_last`, it is the last one again.
  void end_step(Step& step, const Reading& reading, bool extends_last);

  Course& course() { return course_; }
  [[nodiscard]] Course finish(const Reading& reading);

 private:
  struct Place {
    std::int64_t steps = 0;  ///< How many had a call from it,
    std::int64_t last = -1;  ///< and the last of them.
  };
  struct Totals {
    double steps = 0;
    double seconds = 0;
    double samples = 0;
    double tokens = 0;
  };

  void add_point(const CoursePoint& point);
  void count_last_step();

  Course course_;
  std::unordered_map<std::uint64_t, Place> places_;
  std::int64_t steps_per_point_ = 1;
  double step_start_seconds_ = 0;
  Step last_;  ///< It is counted once no other optimizer can extend it.
  bool is_last_aside_ = false;
  bool is_aside_ = false;
  Totals ordinary_;
};

}  // namespace dryfit::steps
