#include "core/analysis/members.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/analysis/causes.h"
#include "core/timing/joined_clock.h"
#include "dryfit/units.h"

namespace dryfit {
namespace {

/// Stretches a rank's own time to the job's. The difference is its bubble.
void add_bubble(StepTime& time, double seconds, double low_seconds, double high_seconds) {
  seconds = std::max(seconds, time.step_seconds);
  if (seconds <= 0) return;
  time.bubble_seconds = seconds - time.step_seconds;
  const double own_share = time.step_seconds / seconds;
  time.step_seconds = seconds;
  time.low_seconds = std::min(low_seconds, seconds);
  time.high_seconds = std::max(high_seconds, seconds);
  time.flop_utilization *= own_share;
  time.bounds.push_back({"bubble", time.bubble_seconds});
  time.phases.push_back({"bubble", time.bubble_seconds});
  time.bound = std::ranges::max(time.bounds, {}, &TimeShare::seconds).name;
  for (std::vector<TimeShare>* shares : {&time.modules, &time.operations}) {
    shares->push_back({"(waiting for other ranks)", time.bubble_seconds});
    std::ranges::stable_sort(*shares, std::greater(), &TimeShare::seconds);
  }
  for (std::optional<double>* rate : {&time.samples_per_second, &time.tokens_per_second}) {
    if (*rate) **rate *= own_share;
  }
}

void drop_time(Estimate& estimate, std::string why) {
  estimate.time.reset();
  estimate.why_no_time = std::move(why);
}

void join_times(std::vector<Estimate>& estimates, const std::vector<const Recording*>& ranks) {
  const auto untimed = std::ranges::find_if(estimates, [](const Estimate& each) { return !each.time; });
  if (untimed != estimates.end()) {
    const std::string why = fmt::format("On {}: {}", member_name(*untimed->recording), untimed->why_no_time);
    for (Estimate& each : estimates) drop_time(each, why);
    return;
  }
  const std::optional<std::size_t> step = common_step(ranks);
  const auto seconds_at = [&](Clock::Pace pace) {
    const Clock::Span span = span_of_step(join_ranks(ranks, pace), step);
    return span.end_seconds - span.start_seconds;
  };
  const double seconds = seconds_at(Clock::Pace::expected);
  const double low_seconds = seconds_at(Clock::Pace::fast);
  const double high_seconds = seconds_at(Clock::Pace::slow);
  std::optional<StepTime> first;
  for (Estimate& each : estimates) {
    if (step && each.recording->steps.empty()) drop_time(each, "This rank made no optimizer step, though others did.");
    if (!each.time) continue;
    add_bubble(*each.time, seconds, low_seconds, high_seconds);
    // Only a pipeline's first stage sees the tokens.
    if (!first || (!first->tokens_per_second && each.time->tokens_per_second)) first = each.time;
  }
  for (Estimate& each : estimates) {
    if (!first || !each.time || !exchanges_messages(*each.recording)) continue;
    each.time->samples_per_second = first->samples_per_second;
    each.time->tokens_per_second = first->tokens_per_second;
  }
}

/// The warnings of any rank or card are warnings about the whole run.
void add_doubts(Estimate& leader, const Estimate& other) {
  const std::string name = member_name(*other.recording);
  const bool does_not_fit = other.out_of_memory || other.memory.spare_bytes.value_or(0) < 0;
  if (does_not_fit && leader.fits) {
    const std::int64_t bytes = other.memory.needed_bytes + other.memory.projected_bytes;
    leader.warnings.push_back(fmt::format("The run fails on {}, which needs {}.", name, format_bytes(bytes)));
  }
  const auto add_new = [&](std::vector<std::string>& own, const std::vector<std::string>& theirs) {
    for (const std::string& text : theirs) {
      if (std::ranges::none_of(own, [&](const std::string& each) { return each.ends_with(text); }))
        own.push_back(fmt::format("On {}: {}", name, text));
    }
  };
  add_new(leader.warnings, other.warnings);
  add_new(leader.assumptions, other.assumptions);
}

}  // namespace

bool concerns_card(const Recording& recording, const Event& event, Index card) {
  using enum EventKind;
  if (event.kind == allocate || event.kind == free || event.kind == record_stream)
    return recording.allocations[event.subject].device == card;
  return event.device == card || (event.kind != empty_cache && event.kind != release_pool);
}

void narrow_to_card(Recording& recording, Index card) {
  recording.device = card;
  std::vector<std::size_t> new_positions = {0};
  for (const Event& event : std::exchange(recording.events, {})) {
    if (concerns_card(recording, event, card)) recording.events.push_back(event);
    new_positions.push_back(recording.events.size());
  }
  const auto move = [&](auto&... positions) { ((positions = new_positions.at(positions)), ...); };
  for (Step& step : recording.steps) move(step.begin, step.end);
  if (recording.out_of_memory) move(recording.out_of_memory->event);
  if (recording.look_ahead) {
    for (LoaderPass& pass : recording.look_ahead->passes) move(pass.begin, pass.end, pass.largest_event);
  }
}

Neediness neediness_of(const Recording& recording) {
  Estimate estimate{.memory = find_peaks(recording)};
  const MemorySummary& memory = estimate.memory;
  project_growth(estimate, recording, find_growth(recording));
  const std::int64_t beyond_limit =
      memory.peak_reserved_bytes + memory.projected_bytes - recording.memory_limit_bytes.value_or(0);
  return {recording.out_of_memory.has_value(), beyond_limit, memory.peak_allocated_bytes};
}

std::size_t neediest(const std::vector<Recording>& members) {
  std::vector<Neediness> needs(members.size());
  std::ranges::transform(members, needs.begin(), neediness_of);
  return std::ranges::max_element(needs) - needs.begin();
}

Recording led_by(std::size_t leader, std::vector<Recording> members) {
  Recording recording = std::move(members.at(leader));
  members.erase(members.begin() + static_cast<std::ptrdiff_t>(leader));
  recording.others = std::move(members);
  return recording;
}

bool exchanges_messages(const Recording& recording) {
  return std::ranges::any_of(recording.channels,
                             [](const Channel& channel) { return channel.kind != Channel::Kind::collective; });
}

std::string member_name(const Recording& recording) {
  return recording.job.devices > 1 ? fmt::format("cuda:{}", recording.device)
                                   : fmt::format("rank {}", recording.job.rank);
}

Estimate summarize(std::shared_ptr<const Recording> recording) {
  if (recording->others.empty()) {
    Estimate estimate = summarize_alone(std::move(recording));
    add_course(estimate);
    return estimate;
  }
  const std::vector<const Recording*> members = members_of(*recording);
  std::vector<Estimate> estimates;
  estimates.reserve(members.size());
  for (const Recording* member : members) estimates.push_back(summarize_alone({recording, member}));
  if (recording->job.devices == 1) join_times(estimates, members);
  for (Estimate& each : estimates) {
    if (each.time) each.time->flop_utilization /= static_cast<double>(each.recording->job.devices);
    add_course(each);
  }
  Estimate leader = estimates[std::ranges::find(members, recording.get()) - members.begin()];
  for (const Estimate& each : estimates) {
    if (each.recording != recording) add_doubts(leader, each);
  }
  leader.members = std::move(estimates);
  return leader;
}

}  // namespace dryfit
