#include "steps/loops.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace dryfit::steps {
namespace {

constexpr std::int64_t kRoundsAtAStop = 8;

}  // namespace

std::int64_t rounds_to_next_stop(std::int64_t first_number, std::int64_t length, std::int64_t left, double stops) {
  std::int64_t stride = 10;
  while (stride <= length && static_cast<double>(stride) * stops < static_cast<double>(length)) stride *= 10;
  const std::int64_t next = std::max<std::int64_t>(first_number, 0) + (length - left);
  const std::int64_t to_round_number = stride - (((next + stride - 2) % stride) + 2);
  return std::max<std::int64_t>(std::min(to_round_number, left) - (kRoundsAtAStop / 2), 0);
}

void Loops::add(std::shared_ptr<Loop> loop, const Span& now) {
  if (last_cut_pass_ && last_cut_pass_->place == loop->place) {
    update(now);
    knows_what_was_left_out_ &= rounds_of_ranges(last_cut_pass_->first_step) != last_cut_pass_->rounds_around;
    last_cut_pass_.reset();
  }
  const std::int64_t length = loop->length;
  running_.push_back({.loop = std::move(loop), .start = now, .left = length, .left_at_last_cut = length});
  if (running_.size() % 64 == 0) update(now);
}

std::int64_t Loops::rounds_of_ranges(double before_step) const {
  std::int64_t rounds = 0;
  for (const Running& each : running_)
    rounds += each.loop->first_number && each.start.steps <= before_step ? each.begun() : 0;
  return rounds;
}

void Loops::update(const Span& now, bool is_within_step) {
  for (Running& each : running_) {
    const std::int64_t left = each.loop->left().value_or(-1);
    if (std::exchange(each.left, left) != left && each.begun() > 1)
      each.last_moved_step = now.steps + (is_within_step ? 1 : 0);
  }
  std::erase_if(running_, [](const Running& each) { return each.left < 0; });
}

std::optional<double> Loops::steps_left(const Span& now) {
  update(now, /*is_within_step=*/false);
  std::optional<double> left;
  for (const Running& each : std::views::reverse(running_)) {
    const double done = now.steps - each.start.steps;
    if (each.begun() == 0 || done == 0) continue;
    const auto begun = static_cast<double>(each.begun());
    // An outer loop's round ends with the loops inside it. One that keeps pace with them, as in zip, adds nothing.
    const bool is_outer = left && each.last_moved_step < now.steps;
    const double own = static_cast<double>(each.left) * (done + (is_outer ? *left : 0)) / begun;
    left = is_outer ? *left + own : std::max(left.value_or(0), own);
  }
  return left;
}

bool Loops::is_long(const Running& running, const Span& now, Shortening how) const {
  const std::int64_t long_range = how == Shortening::hurried ? kRoundsAtAStop : 256;
  if (running.loop->first_number) return running.left > long_range && now.steps > running.start.steps;
  // A range that takes a batch in each round counts on there being one.
  const auto takes_from_it = [&](const Running& other) {
    return other.loop->first_number && other.last_moved_step > running.start.steps + 1;
  };
  return running.left > kRoundsAtAStop && std::ranges::none_of(running_, takes_from_it);
}

bool Loops::can_shorten(const Span& now) {
  update(now);
  return std::ranges::any_of(
      running_, [&](const Running& each) { return each.begun() > 0 && is_long(each, now, Shortening::loops); });
}

Loops::Span Loops::round_of(Running& running, const Span& now) {
  constexpr std::int64_t kManyRounds = 64;
  if (running.round) return *running.round;
  const auto begun = static_cast<double>(running.begun());
  const Span own{(now.steps - running.start.steps) / begun, (now.seconds - running.start.seconds) / begun};
  if (running.begun() >= kManyRounds) rounds_[running.loop->place] = own;
  const auto known = rounds_.find(running.loop->place);
  return *(running.round = known == rounds_.end() ? own : known->second);
}

std::optional<Loops::Span> Loops::shorten(const Span& now, Shortening how) {
  constexpr double kStopsOfOneStep = 100;
  update(now);
  for (Running& each : std::views::reverse(running_)) {
    const std::optional<std::int64_t> first = each.loop->first_number;
    const bool has_steps = now.steps > each.start.steps;
    if (how == Shortening::passes ? first || has_steps : now.steps - each.start.steps < 3) continue;
    if (!is_long(each, now, how) || each.left_at_last_cut - each.left < kRoundsAtAStop) continue;
    const double steps_a_round = (now.steps - each.start.steps) / static_cast<double>(each.begun());
    const double stops = how == Shortening::hurried ? 0 : kStopsOfOneStep / std::max(steps_a_round, 1.0);
    const std::int64_t rounds = first ? rounds_to_next_stop(*first, each.loop->length, each.left, stops) : each.left;
    if (rounds == 0) continue;
    const Span round = round_of(each, now);
    if (!first && has_steps) last_cut_pass_ = {each.loop->place, each.start.steps, rounds_of_ranges(each.start.steps)};
    each.loop->leave_out(rounds);
    each.left_at_last_cut = each.left -= rounds;
    const Span left_out{round.steps * static_cast<double>(rounds), round.seconds * static_cast<double>(rounds)};
    // The loops inside it have had no part in that.
    for (Running* inner = &each + 1; inner != running_.data() + running_.size(); ++inner)
      inner->start = {inner->start.steps + left_out.steps, inner->start.seconds + left_out.seconds};
    return left_out;
  }
  return std::nullopt;
}

}  // namespace dryfit::steps
