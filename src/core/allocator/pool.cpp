#include "core/allocator/pool.h"

#include <algorithm>
#include <limits>

#include "core/allocator/counters.h"
#include "dryfit/units.h"

namespace dryfit::allocator {
namespace {

bool is(const Span* span, Span::Use use) { return span != nullptr && span->use == use; }
bool is_idle(const Span* span) { return is(span, Span::Use::kCached) || is(span, Span::Use::kUnmapped); }

// A span at the edge of unmapped space counts as large as it could grow, so that holes are filled first.
std::int64_t reach(const Span* span) {
  return span->bytes + (is(span->after, Span::Use::kUnmapped) ? span->after->bytes : 0);
}

constexpr std::uint64_t kRegionBytes = 8 * kGiB;

// The idle bytes around a hole. Where they run on into another hole, changes far away could add to them, and
// there is no bound.
std::int64_t room_bound(const Span& hole) {
  if (is_idle(hole.after) && is_idle(hole.after->after)) return std::numeric_limits<std::int64_t>::max();
  return hole.bytes + (is_idle(hole.before) ? hole.before->bytes : 0) + (is_idle(hole.after) ? hole.after->bytes : 0);
}

bool has_room(const Span* span, std::int64_t bytes) {
  for (; bytes > 0 && is_idle(span); span = span->after) bytes -= span->bytes;
  return bytes <= 0;
}

}  // namespace

std::int64_t Span::bytes_before_pages() const {
  const auto offset = static_cast<std::int64_t>(address - segment_address);
  return round_up(offset, page_bytes) - offset;
}

std::int64_t Span::bytes_in_pages() const {
  return bytes < page_bytes ? 0 : (bytes - bytes_before_pages()) / page_bytes * page_bytes;
}

Span* Pool::store(Span span) {
  if (spare_.empty()) return &spans_.emplace_back(std::move(span));
  Span* slot = spare_.back();
  spare_.pop_back();
  *slot = std::move(span);
  return slot;
}

Span* Pool::add_segment(std::uint64_t address, std::int64_t bytes, StreamId stream, std::int64_t page_bytes) {
  return store({.address = address,
                .bytes = bytes,
                .stream = stream,
                .segment_address = address,
                .page_bytes = page_bytes,
                .rank = ties_by_address_ ? 0 : ++last_rank_,
                .small_pool = small_});
}

void Pool::remove(Span* span) {
  if (span->before != nullptr) span->before->after = span->after;
  if (span->after != nullptr) span->after->before = span->before;
  span->use = Span::Use::kSpare;
  spare_.push_back(span);
}

Span* Pool::split(Span* span, std::int64_t bytes, Newer newer) {
  Span* rest = store(*span);
  rest->address += bytes;
  rest->bytes -= bytes;
  rest->before = span;
  if (rest->after != nullptr) rest->after->before = rest;
  span->after = rest;
  span->bytes = bytes;
  if (ties_by_block_) (newer == Newer::kFront ? span : rest)->rank = ++last_rank_;
  return rest;
}

void Pool::deposit(Span* span, Span::Use use) {
  for (Span* neighbour : {span->before, span->after}) {
    if (!is(neighbour, use)) continue;
    withdraw(neighbour);
    span->address = std::min(span->address, neighbour->address);
    span->bytes += neighbour->bytes;
    remove(neighbour);
  }
  span->use = use;
  if (!most_room_.empty()) forget_room_around(*span);
  if (use == Span::Use::kUnmapped) {
    span->entry = unmapped_.insert(by_address(span)).first;
    return;
  }
  if (spare_entries_.empty()) {
    span->entry = cached_.insert(by_size(span)).first;
  } else {
    spare_entries_.back().value() = by_size(span);
    span->entry = cached_.insert(std::move(spare_entries_.back())).position;
    spare_entries_.pop_back();
  }
  span->cached_at = clock_;
  count_split(*span, 1);
  if (span->expandable() ? span->bytes_in_pages() > 0 : span->whole_segment()) {
    span->releasable_slot = std::ssize(releasable_);
    releasable_.push_back(span);
  }
}

void Pool::withdraw(Span* span) {
  if (span->use == Span::Use::kUnmapped) {
    unmapped_.erase(span->entry);
  } else {
    spare_entries_.push_back(cached_.extract(span->entry));
    count_split(*span, -1);
  }
  span->use = Span::Use::kAllocated;
  if (span->releasable_slot < 0) return;
  releasable_.back()->releasable_slot = span->releasable_slot;
  releasable_[span->releasable_slot] = releasable_.back();
  releasable_.pop_back();
  span->releasable_slot = -1;
}

Span* Pool::best_fit(StreamId stream, std::int64_t bytes, bool use_expandable) const {
  Span* best = nullptr;
  for (auto entry = cached_.lower_bound({stream, bytes, 0, 0, nullptr});
       entry != cached_.end() && entry->stream == stream; ++entry) {
    if (entry->span->expandable() && !use_expandable) continue;
    if (best != nullptr && reach(entry->span) >= reach(best)) break;
    best = entry->span;
    if (reach(best) == best->bytes) break;
  }
  return best;
}

Span* Pool::at_least(StreamId stream, std::int64_t bytes) const {
  const auto entry = cached_.lower_bound({stream, bytes, 0, 0, nullptr});
  return entry != cached_.end() && entry->stream == stream ? entry->span : nullptr;
}

Span* Pool::cached_around(StreamId stream, std::uint64_t address, std::int64_t bytes) const {
  for (auto entry = cached_.lower_bound({stream, bytes, 0, 0, nullptr});
       entry != cached_.end() && entry->stream == stream; ++entry) {
    if (entry->address <= address && address + bytes <= entry->address + entry->bytes) return entry->span;
  }
  return nullptr;
}

Span* Pool::room_to_expand(StreamId stream, std::int64_t bytes) {
  auto entry = unmapped_.lower_bound({stream, 0, 0, 0, nullptr});
  while (entry != unmapped_.end() && entry->stream == stream) {
    const std::uint64_t region = entry->address / kRegionBytes;
    const auto end = unmapped_.lower_bound({stream, 0, 0, (region + 1) * kRegionBytes, nullptr});
    const auto known = most_room_.find({stream, region});
    if (known == most_room_.end() || known->second >= bytes) {
      std::int64_t most = 0;
      for (; entry != end; ++entry) {
        Span* first = is_idle(entry->span->before) ? entry->span->before : entry->span;
        if (has_room(first, bytes)) return first;
        most = std::max(most, room_bound(*entry->span));
      }
      most_room_[{stream, region}] = most;
    }
    entry = end;
  }
  return nullptr;
}

void Pool::forget_room_around(const Span& span) {
  const Span* farther = is_idle(span.before) ? span.before->before : nullptr;
  for (const Span* near : std::initializer_list<const Span*>{farther, span.before, &span, span.after}) {
    if (is(near, Span::Use::kUnmapped)) most_room_.erase({span.stream, near->address / kRegionBytes});
  }
}

std::vector<Span*> Pool::releasable() const {
  std::vector<Span*> spans = releasable_;
  std::ranges::sort(spans, [](Span* left, Span* right) { return by_size(left) < by_size(right); });
  return spans;
}

void Pool::count_split(const Span& span, std::int64_t sign) {
  if (span.expandable() || span.whole_segment()) return;
  split_count_ += sign;
  split_bytes_ += sign * span.bytes;
}

void Pool::report_splits(AllocatorStats& stats) const {
  set(stats.inactive_split, small_, split_count_);
  set(stats.inactive_split_bytes, small_, split_bytes_);
}

}  // namespace dryfit::allocator
