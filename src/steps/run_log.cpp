#include "steps/run_log.h"

#include <algorithm>
#include <utility>

namespace dryfit::steps {

Activity RunLog::activity_of(std::uint64_t place, bool trains) {
  if (trains) return Activity::training;
  // A teacher, or a GAN's other half, runs without gradients in most steps.
  Place& known = places_[place];
  if (std::exchange(known.last, course_.steps) != course_.steps) ++known.steps;
  if (course_.steps == 0) return course_.last_activity;
  return 2 * (known.steps - 1) > course_.steps ? Activity::training : Activity::validation;
}

void RunLog::enter(Activity activity, const Reading& reading) {
  note(reading);
  if (activity == Activity::validation || activity == Activity::saving) is_aside_ = true;
  if (activity == Activity::validation && course_.last_activity != activity) ++course_.validations;
  course_.last_activity = activity;
}

void RunLog::note(const Reading& reading) {
  constexpr std::size_t kMostPoints = 1024;
  if (reading.allocated_bytes == 0) return;
  add_point({course_.steps + course_.omitted_steps, reading.seconds, course_.last_activity, reading.allocated_bytes,
             reading.reserved_bytes});
  while (course_.points.size() > kMostPoints) {
    steps_per_point_ *= 2;
    for (const CoursePoint& point : std::exchange(course_.points, {})) add_point(point);
  }
}

void RunLog::add_point(const CoursePoint& point) {
  std::vector<CoursePoint>& points = course_.points;
  for (auto near = points.rbegin(); near != points.rend(); ++near) {
    if (near->step / steps_per_point_ != point.step / steps_per_point_) break;
    if (near->activity != point.activity) continue;
    near->allocated_bytes = std::max(near->allocated_bytes, point.allocated_bytes);
    near->reserved_bytes = std::max(near->reserved_bytes, point.reserved_bytes);
    return;
  }
  points.push_back(point);
}

void RunLog::count_last_step() {
  constexpr std::int64_t kWarmUpSteps = 2;
  course_.whole_steps += last_.number > 0 && last_.is_whole ? 1 : 0;
  if (last_.number <= kWarmUpSteps || is_last_aside_) return;
  ordinary_ = {ordinary_.steps + 1, ordinary_.seconds + last_.seconds,
               ordinary_.samples + static_cast<double>(last_.samples),
               ordinary_.tokens + static_cast<double>(last_.tokens)};
}

void RunLog::end_step(Step& step, const Reading& reading, bool extends_last) {
  enter(Activity::training, reading);
  if (!extends_last) {
    count_last_step();
    ++course_.steps;
    is_last_aside_ = false;
  }
  step.number = course_.steps;
  step.seconds += reading.seconds - std::exchange(step_start_seconds_, reading.seconds);
  is_last_aside_ |= std::exchange(is_aside_, false);
  last_ = step;
}

Course RunLog::finish(const Reading& reading) {
  constexpr double kFewestForAMean = 6;
  const Activity last = course_.last_activity;
  if (last == Activity::training && course_.steps > 0) course_.last_activity = Activity::after_training;
  note(reading);
  course_.last_activity = last;
  count_last_step();
  if (ordinary_.steps >= kFewestForAMean) {
    course_.step_seconds = ordinary_.seconds / ordinary_.steps;
    course_.step_samples = ordinary_.samples / ordinary_.steps;
    course_.step_tokens = ordinary_.tokens / ordinary_.steps;
  }
  return course_;
}

}  // namespace dryfit::steps
