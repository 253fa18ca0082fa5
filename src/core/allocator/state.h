#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "core/allocator/pool.h"
#include "core/allocator/reserve.h"
#include "dryfit/caching_allocator.h"

namespace dryfit {

struct CachingAllocator::State {
  using Pool = allocator::Pool;
  using Span = allocator::Span;

  State(const AllocatorSettings& initial, const DeviceMemory& device)
      : settings(initial), memory(device), reserve(stats, device.total_bytes) {}

  Pool& pool(bool small) { return small ? small_pool : large_pool; }
  [[nodiscard]] bool collects_garbage() const { return fraction_bytes && settings.garbage_collection_threshold > 0; }

  /// A withdrawn span of at least `bytes`, or null.
  Span* take_cached(Pool& from, StreamId stream, std::int64_t bytes);
  [[nodiscard]] bool rejects(std::int64_t bytes) const;
  Span* take_new(Pool& from, StreamId stream, std::int64_t bytes);
  Span* ask_driver(Pool& from, StreamId stream, std::int64_t bytes, bool within_limit);

  void hand_out(Span* span, std::int64_t requested_bytes);
  void cut_and_hand_out(Span* span, std::int64_t rounded_bytes, std::int64_t requested_bytes);
  void recycle(Span* span);
  Span* allocated_span(std::uint64_t address) const;

  void complete_stream(StreamId stream, std::int64_t mark = std::numeric_limits<std::int64_t>::max());
  void complete_all_streams();
  /// Those of `from` that can go back to the driver, and are in no private pool that is held.
  [[nodiscard]] std::vector<Span*> releasable(const Pool& from) const;
  void release_everything();
  bool release_oversize(Pool& from, StreamId stream, std::int64_t bytes);
  void collect_garbage();

  AllocatorSettings settings;
  DeviceMemory memory;
  std::optional<std::int64_t> fraction_bytes;
  AllocatorStats stats;
  Pool small_pool{true, settings};
  Pool large_pool{false, settings};
  allocator::Reserve reserve;
  std::unordered_map<std::uint64_t, Span*> allocated;
  /// Freed blocks in their order, each with the last mark before it was freed.
  std::map<StreamId, std::vector<std::pair<std::int64_t, Span*>>> awaiting;
  std::int64_t last_mark = 0;
  std::set<std::int64_t> held_pools;
};

}  // namespace dryfit
