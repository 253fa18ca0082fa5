#include "device/following/chronicle.h"

#include <ATen/SequenceNumber.h>

#include "core/analysis/causes.h"
#include "core/analysis/members.h"
#include "device/session.h"
#include "dryfit/error.h"
#include "dryfit/units.h"

namespace dryfit::device {
namespace {

using Keep = steps::Thinner::Keep;

constexpr std::int64_t kFirstSteps = 3;

std::int64_t allocated_now() {
  std::int64_t bytes = 0;
  for (Device& each : session().devices())
    bytes = std::max(bytes, each.allocator().stats().allocated_bytes.all.current);
  return bytes;
}

}  // namespace

Chronicle::Chronicle(std::size_t whole_events) : whole_events_(whole_events) {
  const DeviceLock lock;
  clock_.emplace(recorder().recording(), TimeParameters());
}

std::span<const Event> Chronicle::catch_up(std::optional<std::size_t> end) {
  const Recording& recording = recorder().recording();
  const std::size_t begin =
      std::exchange(timed_events_, std::max(timed_events_, end.value_or(recording.events.size())));
  const std::span<const Event> events = events_of(recording, {begin, timed_events_});
  const bool has_one_card = recording.job.devices == 1;
  try {
    for (const Event& event : events) {
      if (clock_ && event.kind != EventKind::free && (has_one_card || concerns_card(recording, event, 0)))
        clock_->advance(event);
    }
  } catch (const Error&) {
    clock_.reset();
  }
  return events;
}

steps::RunLog::Reading Chronicle::read() {
  catch_up();
  const steps::RunLog::Reading reading{seconds(), std::exchange(recorder().most_allocated_bytes, 0),
                                       std::exchange(recorder().most_reserved_bytes, 0)};
  stretch_.allocated_bytes = std::max(stretch_.allocated_bytes, reading.allocated_bytes);
  stretch_.reserved_bytes = std::max(stretch_.reserved_bytes, reading.reserved_bytes);
  peak_bytes_ = std::max(peak_bytes_, reading.allocated_bytes);
  return reading;
}

bool Chronicle::has_room_for_events() const {
  constexpr std::size_t kMoreForNovelties = 4;
  return recorder().recording().events.size() < whole_events_ * (has_novelty_ ? kMoreForNovelties : 1) &&
         (has_novelty_ || recorder().thinned_events == 0);
}

void Chronicle::cut(Keep keep, bool extends_last) {
  Recorder& writer = recorder();
  Recording& recording = writer.recording();
  thinner_.cut(recording.events.size(), keep, stretch_.allocated_bytes, stretch_.reserved_bytes, extends_last);
  stretch_ = {};
  has_novelty_ = false;
  if (!thinner_.is_due()) return;
  std::size_t step_begin = writer.step_begin();
  std::vector<std::size_t*> positions = {&step_begin};
  if (recording.out_of_memory) positions.push_back(&recording.out_of_memory->event);
  for (Device& each : session().devices()) {
    if (each.failure_event() != nullptr) positions.push_back(each.failure_event());
  }
  const std::int64_t before = std::ssize(recording.events);
  thinner_.thin(recording, positions, writer.unused_allocations);
  writer.thinned_events += before - std::ssize(recording.events);
  writer.note_thinning(step_begin);
  timed_events_ = recording.events.size();
  for (Device& each : session().devices()) each.streams().resume_from(clock_ ? &*clock_ : nullptr);
}

std::int64_t Chronicle::begin_model_call(std::uint64_t place, bool trains) {
  constexpr std::int64_t kMostMicroBatches = 64;
  const DeviceLock lock;
  const Activity activity = log_.activity_of(place, trains);
  if (activity != log_.course().last_activity) {
    end_rounds();
    log_.enter(activity, read());
  }
  if (rounds_.count == 0) rounds_.place = place;
  if (place != rounds_.place) return 0;
  // A long loop without steps is cut into its rounds, so that it can be thinned too.
  const bool is_training = activity == Activity::training;
  const bool is_timed = is_training && steps_ > 0 && steps_ < kFirstSteps;
  if (++rounds_.count > (is_training ? kMostMicroBatches : 1) && !is_timed) {
    log_.note(read());
    rounds_.last_bytes = allocated_now();
    if (rounds_.cuts++ == 0) rounds_.first_bytes = rounds_.last_bytes;
    cut(has_room_for_events() ? Keep::events : Keep::nothing, false);
  }
  return rounds_.count;
}

// What validation keeps is gone by the next step, so it has to be found now.
void Chronicle::end_rounds() {
  constexpr std::int64_t kNotableBytes = 32 * kMiB;
  const Rounds rounds = std::exchange(rounds_, {});
  const std::int64_t most = growing_rounds_ ? growing_rounds_->growth_bytes_per_batch * growing_rounds_->batches : 0;
  if (rounds.last_bytes - rounds.first_bytes < std::max(kNotableBytes, most)) return;
  const std::vector<GrowingLine> lines = find_growth(recorder().recording(), thinner_.last_ends(rounds.cuts));
  LoaderPass pass{.batches = rounds.count, .real_batches = rounds.count};
  for (const GrowingLine& line : lines) pass.growth_bytes_per_batch += line.peak_bytes_per_round();
  if (lines.empty()) return;
  pass.growth_source = lines.front().source;
  growing_rounds_ = pass;
}

void Chronicle::begin_saving() {
  const DeviceLock lock;
  if (steps_ > 0 && log_.course().last_activity != Activity::saving) log_.enter(Activity::saving, read());
}

void Chronicle::begin_backward() {
  catch_up();
  first_serial_of_backward = recorder().last_serial + 1;
  first_node_of_backward = at::sequence_number::peek();
}

void Chronicle::note_skip(bool is_resized) {
  if (!std::exchange(has_skipped_, true) && !std::exchange(has_ever_skipped_, true)) {
    recorder().assume_throughout(
        "A call of a model or an optimizer is skipped where an earlier one had the same sizes and settings. It runs "
        "again at widening intervals, so a rare change that shows in neither can be missed.",
        "skipped calls that repeat earlier ones");
  }
  log_.course().resized_calls += is_resized ? 1 : 0;
}

void Chronicle::end_step(bool extends_last, std::int64_t samples, std::int64_t tokens) {
  const DeviceLock lock;
  end_rounds();
  session().owner().end_step(extends_last);
  Step& step = recorder().recording().steps.back();
  if (!extends_last) std::tie(step.samples, step.tokens) = std::pair(samples, tokens);
  step.is_whole &= !std::exchange(has_skipped_, false);
  if (has_shortened_) log_.set_aside();
  log_.end_step(step, read(), extends_last);
  steps_ = step.number;
  const std::int64_t kept = allocated_now();
  if (const std::int64_t working = stretch_.allocated_bytes - kept;
      working > most_working_bytes_ + (most_working_bytes_ / 100)) {
    most_working_bytes_ = working;
    last_larger_step_ = steps_;
  }
  const bool is_landmark = kept_bytes_.empty() || steps_ > kept_bytes_.back().first + (kept_bytes_.back().first / 8);
  if (is_landmark) kept_bytes_.emplace_back(steps_, kept);
  const bool keeps_events = steps_ <= kFirstSteps || has_room_for_events();
  cut(keeps_events ? Keep::events : is_landmark ? Keep::end : Keep::nothing, extends_last);
  steps_left_ = loops_.steps_left(now());
}

std::int64_t Chronicle::room_bytes() const { return peak_bytes_ - allocated_now(); }

bool Chronicle::grows() const {
  constexpr double kLongRunSteps = 1e6;
  const DeviceLock lock;
  const auto earlier =
      std::ranges::upper_bound(kept_bytes_, std::pair<std::int64_t, std::int64_t>(steps_ - 1 - (steps_ / 4), 0));
  if (earlier == kept_bytes_.end() || earlier->first >= steps_) return false;
  const double rate =
      static_cast<double>(allocated_now() - earlier->second) / static_cast<double>(steps_ - earlier->first);
  const std::int64_t spare = current_device().total_bytes() - current_device().gpu().context_bytes - peak_bytes_;
  return rate * steps_left_.value_or(kLongRunSteps) > static_cast<double>(spare) / 4;
}

steps::Loops::Span Chronicle::now() const { return {static_cast<double>(steps_) + omitted_steps_, seconds()}; }

void Chronicle::add_loop(std::shared_ptr<steps::Loop> loop) { loops_.add(std::move(loop), now()); }

void Chronicle::shorten(steps::Shortening how) {
  constexpr std::int64_t kHarmlessBytesPerRound = 4 * kKiB;
  const DeviceLock lock;
  if (how == steps::Shortening::passes &&
      rounds_.last_bytes - rounds_.first_bytes > kHarmlessBytesPerRound * rounds_.cuts)
    return;
  const std::optional<steps::Loops::Span> left_out = loops_.shorten(now(), how);
  if (!left_out) return;
  has_shortened_ = true;
  omitted_steps_ += left_out->steps;
  log_.course().omitted_steps = omitted_steps();
  streams().pass(left_out->seconds, 0);
  streams().synchronize();
  catch_up();
}

void Chronicle::finish(bool has_ended, bool is_length_known, std::optional<LookAhead> look_ahead) {
  const DeviceLock lock;
  end_rounds();
  Recording& recording = recorder().recording();
  Course& course = recording.course.emplace(log_.finish(read()));
  course.reached_end = has_ended && !has_shortened_;
  course.is_thinned = recorder().thinned_events > 0;
  if (has_ended && is_length_known && loops_.knows_what_was_left_out() && clock_) course.seconds = seconds();
  if (!look_ahead) return;
  constexpr double kMostSteps = 1e15;
  const double real_steps = now().steps + (has_ended ? 0 : steps_left_.value_or(0));
  // Once a loop was cut, others may stand still, and their pace says nothing of what is left.
  const bool has_length = (has_ended || (steps_left_ && omitted_steps_ == 0)) && loops_.knows_what_was_left_out();
  look_ahead->real_steps = has_length ? std::llround(std::min(real_steps, kMostSteps)) : 0;
  look_ahead->validated = course.validations > 0;
  look_ahead->reached_end = has_ended;
  if (growing_rounds_) look_ahead->passes.push_back(*growing_rounds_);
  recording.look_ahead = std::move(look_ahead);
}

}  // namespace dryfit::device
