#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "dryfit/caching_allocator.h"

namespace dryfit::allocator {

struct Span;

/// An idle span, under the key that it is found by.
struct Entry {
  StreamId stream;
  std::int64_t bytes;
  std::int64_t rank;
  std::uint64_t address;
  Span* span;

  bool operator<(const Entry& other) const {
    return std::tie(stream, bytes, rank, address) < std::tie(other.stream, other.bytes, other.rank, other.address);
  }
};

/// A piece of a segment, linked to its neighbours. The pieces of a segment cover it without gaps.
struct Span {
  enum class Use : std::uint8_t { kSpare, kAllocated, kAwaitingFree, kCached, kUnmapped };

  std::uint64_t address = 0;
  std::int64_t bytes = 0;
  std::int64_t requested_bytes = 0;
  StreamId stream = 0;
  std::uint64_t segment_address = 0;
  std::int64_t page_bytes = 0;  ///< Positive in an expandable segment.
  std::int64_t rank = 0;        ///< Breaks ties between equal sizes, before the address does.
  Span* before = nullptr;
  Span* after = nullptr;
  std::int64_t cached_at = 0;         ///< On the pool's clock.
  std::int64_t releasable_slot = -1;  ///< Its place in the pool's list of releasable spans.
  std::set<Entry>::iterator entry{};  ///< Its place in the pool's index, while it is idle.
  std::vector<StreamId> other_streams{};
  Use use = Use::kAllocated;
  bool small_pool = false;

  [[nodiscard]] bool expandable() const { return page_bytes > 0; }
  [[nodiscard]] bool whole_segment() const { return before == nullptr && after == nullptr; }
  /// For an expandable span: the bytes before its first whole page, and the bytes in whole pages.
  [[nodiscard]] std::int64_t bytes_before_pages() const;
  [[nodiscard]] std::int64_t bytes_in_pages() const;
};

/// The spans of the small or the large pool, with the idle ones indexed. A span must be withdrawn before it changes.
class Pool {
 public:
  Pool(bool small, const AllocatorSettings& settings)
      : small_(small), ties_by_address_(settings.ties_by_address), ties_by_block_(settings.ties_by_block) {}

  /// A new span that covers a whole segment, not yet in any index.
  Span* add_segment(std::uint64_t address, std::int64_t bytes, StreamId stream, std::int64_t page_bytes);
  void remove(Span* span);

  /// The part of a split span that counts as the new block, where ties go to the older one.
  enum class Newer : std::uint8_t { kFront, kRest };
  /// Shortens `span` to `bytes`, and returns the rest.
  Span* split(Span* span, std::int64_t bytes, Newer newer = Newer::kFront);
  /// Indexes a span as cached or unmapped, after it has absorbed its neighbours of the same kind.
  void deposit(Span* span, Span::Use use);
  void withdraw(Span* span);

  /// The cached span that fits best, if any.
  [[nodiscard]] Span* best_fit(StreamId stream, std::int64_t bytes, bool use_expandable) const;
  /// The smallest cached span of at least `bytes` on a stream, if any.
  [[nodiscard]] Span* at_least(StreamId stream, std::int64_t bytes) const;
  /// The cached span that covers these bytes, if any.
  [[nodiscard]] Span* cached_around(StreamId stream, std::uint64_t address, std::int64_t bytes) const;
  /// The lowest span from which mapping pages can make `bytes` contiguous, if any.
  [[nodiscard]] Span* room_to_expand(StreamId stream, std::int64_t bytes);
  /// The cached spans that can go back to the driver: whole segments, and those that hold a whole page.
  /// They come by stream and size.
  [[nodiscard]] std::vector<Span*> releasable() const;

  /// Garbage collection measures a span's age in searches of its pool.
  void tick() { ++clock_; }
  [[nodiscard]] std::int64_t age(const Span& span) const { return clock_ - span.cached_at; }

  /// Writes the count and size of the cached spans that share an ordinary segment.
  void report_splits(AllocatorStats& stats) const;
  [[nodiscard]] bool small() const { return small_; }
  [[nodiscard]] const std::deque<Span>& spans() const { return spans_; }

 private:
  static Entry by_size(Span* span) { return {span->stream, span->bytes, span->rank, span->address, span}; }
  static Entry by_address(Span* span) { return {span->stream, 0, 0, span->address, span}; }
  void forget_room_around(const Span& span);
  Span* store(Span span);
  void count_split(const Span& span, std::int64_t sign);

  bool small_;
  bool ties_by_address_;
  bool ties_by_block_;
  std::int64_t last_rank_ = 0;
  std::deque<Span> spans_;
  std::vector<Span*> spare_;
  std::set<Entry> cached_;
  std::set<Entry> unmapped_;
  std::vector<std::set<Entry>::node_type> spare_entries_;  // The heap is slow beside the rest of a request.
  // By stream and region of addresses: the most room that a search found there, so that the next can skip the region.
  std::map<std::pair<StreamId, std::uint64_t>, std::int64_t> most_room_;
  // Kept apart so that emptying the cache costs nothing for the spans that must stay.
  std::vector<Span*> releasable_;
  std::int64_t split_count_ = 0;
  std::int64_t split_bytes_ = 0;
  std::int64_t clock_ = 0;
};

}  // namespace dryfit::allocator
