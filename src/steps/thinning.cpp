#include "steps/thinning.h"

#include <algorithm>
#include <limits>

namespace dryfit::steps {
namespace {

constexpr std::size_t kLastEndsKept = 12;
constexpr std::size_t kNowhere = std::numeric_limits<std::size_t>::max();

}  // namespace

void Thinner::cut(std::size_t end, Keep keep, std::int64_t allocated_bytes, std::int64_t reserved_bytes,
                  bool extends_last) {
  if (!extends_last || stretches_.empty()) stretches_.push_back({.id = ++last_id_});
  Stretch& last = stretches_.back();
  last.end = end;
  last.keep = std::max(last.keep, keep);
  if (allocated_bytes > allocated_.bytes) allocated_ = {allocated_bytes, last.id};
  if (reserved_bytes > reserved_.bytes) reserved_ = {reserved_bytes, last.id};
}

bool Thinner::is_due() const {
  constexpr std::size_t kFewestEvents = 8192;
  constexpr std::size_t kMostStretches = 4096;
  if (stretches_.size() <= 2 * kLastEndsKept || stretches_.back().keep == Keep::events) return false;
  return stretches_.back().end - begin_ > (2 * length_left_) + kFewestEvents || stretches_.size() > kMostStretches;
}

std::vector<std::size_t> Thinner::last_ends(std::size_t count) const {
  std::vector<std::size_t> ends;
  for (const Stretch& each : std::span(stretches_).last(std::min({count, kLastEndsKept, stretches_.size()})))
    ends.push_back(each.end);
  return ends;
}

// Each stretch with what it keeps for now, and those that keep nothing joined to the next that is thinned.
std::vector<Thinner::Stretch> Thinner::plan() const {
  std::vector<Stretch> planned;
  for (Stretch each : stretches_) {
    if (last_id_ - each.id < std::int64_t{kLastEndsKept}) each.keep = std::max(each.keep, Keep::end);
    if (each.id == last_id_ || each.id == allocated_.stretch || each.id == reserved_.stretch) each.keep = Keep::events;
    if (!planned.empty() && planned.back().keep == Keep::nothing && each.keep == Keep::nothing) planned.pop_back();
    planned.push_back(each);
  }
  return planned;
}

void Thinner::thin(Recording& recording, std::span<std::size_t* const> positions, std::vector<Index>& unused) {
  std::vector<Event>& events = recording.events;
  const std::vector<Stretch> planned = plan();
  std::vector<std::uint8_t> stays(events.size() - begin_, 1);
  made_at_.resize(recording.allocations.size(), kNowhere);
  const std::size_t first_unused = unused.size();
  std::size_t start = begin_;
  for (const Stretch& stretch : planned) {
    for (std::size_t position = start; position < stretch.end && stretch.keep != Keep::events; ++position) {
      const Event& event = events[position];
      if (event.kind == EventKind::allocate) {
        made_at_[event.subject] = position;
        continue;
      }
      if (event.kind == EventKind::free) {
        // A position from an earlier thinning may lie here too, but then some other event is there.
        const std::size_t made = made_at_[event.subject];
        if (made < start || made > position || events[made].kind != EventKind::allocate ||
            events[made].subject != event.subject || recording.allocations[event.subject].pool != 0)
          continue;
        stays[made - begin_] = 0;
        unused.push_back(event.subject);
      }
      stays[position - begin_] = 0;
    }
    start = stretch.end;
  }
  for (const Index index : std::span(unused).subspan(first_unused)) recording.allocations[index].requested_bytes = 0;

  std::vector<std::uint32_t> before(stays.size() + 1);  // How many events stay before each.
  std::size_t next = begin_;
  for (std::size_t offset = 0; offset < stays.size(); ++offset) {
    if (stays[offset] != 0) events[next++] = events[begin_ + offset];
    before[offset + 1] = static_cast<std::uint32_t>(next - begin_);
  }
  events.resize(next);
  const auto moved = [&](std::size_t position) {
    return position < begin_ ? position : begin_ + before[position - begin_];
  };
  for (const Event& event : std::span(events).subspan(begin_)) {
    if (event.kind != EventKind::allocate) continue;
    for (Index* other :
         {&recording.allocations[event.subject].copy_of, &recording.allocations[event.subject].copied_to}) {
      if (*other != kNone && recording.allocations[*other].requested_bytes == 0) *other = kNone;
    }
  }

  std::vector<Step>& steps = recording.steps;
  const auto first = std::ranges::upper_bound(steps, begin_, {}, &Step::end);
  const auto is_dropped = [&](const Step& step) {
    auto stretch = std::ranges::upper_bound(planned, step.begin, {}, &Stretch::end);
    while (stretch != planned.end() && stretch->end <= step.end && stretch->keep == Keep::nothing) ++stretch;
    return &step != &steps.back() && step.begin >= begin_ && (stretch == planned.end() || stretch->end > step.end);
  };
  steps.erase(std::remove_if(first, steps.end(), is_dropped), steps.end());
  for (auto step = std::ranges::upper_bound(steps, begin_, {}, &Step::end); step != steps.end(); ++step) {
    const std::size_t length = step->end - step->begin;
    step->begin = moved(step->begin);
    step->end = moved(step->end);
    step->is_whole &= step->end - step->begin == length;
  }
  for (std::size_t* position : positions) *position = moved(*position);

  // A stretch that was spared only for now may be thinned the next time, unless one that is kept for good follows.
  std::vector<Stretch> left;
  std::size_t settled = begin_;
  for (const Stretch& stretch : planned) {
    const Keep keep = std::ranges::lower_bound(stretches_, stretch.id, {}, &Stretch::id)->keep;
    left.push_back({moved(stretch.end), keep, stretch.id});
    if (keep == Keep::nothing || last_id_ - stretch.id < std::int64_t{kLastEndsKept}) continue;
    settled = left.back().end;
    left.clear();
  }
  stretches_ = std::move(left);
  begin_ = settled;
  length_left_ = events.size() - begin_;
}

}  // namespace dryfit::steps
