#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "dryfit/allocator_settings.h"

namespace dryfit {

using StreamId = std::int64_t;

/// One of the counters behind torch.cuda.memory_stats().
struct Counter {
  std::int64_t current = 0;
  std::int64_t peak = 0;
  std::int64_t allocated = 0;  ///< All increases, added up.
  std::int64_t freed = 0;      ///< All decreases, added up.
};

struct PoolCounters {
  Counter all;
  Counter small_pool;
  Counter large_pool;
};

/// Named as in torch.cuda.memory_stats().
struct AllocatorStats {
  PoolCounters allocation;
  PoolCounters segment;
  PoolCounters active;
  PoolCounters inactive_split;
  PoolCounters allocated_bytes;
  PoolCounters reserved_bytes;
  PoolCounters active_bytes;
  PoolCounters inactive_split_bytes;
  PoolCounters requested_bytes;
  std::int64_t num_alloc_retries = 0;
  std::int64_t num_ooms = 0;            ///< With `overcommit`, the requests that would have failed.
  std::int64_t num_oom_rejections = 0;  ///< Failures under throw_on_cudamalloc_oom, which `num_ooms` leaves out.
  std::int64_t num_device_alloc = 0;
  std::int64_t num_device_free = 0;
};

/// What the device can give the allocator.
struct DeviceMemory {
  std::optional<std::int64_t> available_bytes;  ///< The card less the CUDA context. No value: unlimited.
  std::int64_t total_bytes = 0;  ///< The whole card: memory fractions and expandable address ranges derive from it.
  bool overcommit = false;       ///< When releasing the cache does not help, go past the limit instead of failing.
};

/// Memory taken from the driver or given back to it.
struct SegmentEvent {
  enum class Kind : std::uint8_t { allocate, free, map, unmap };
  Kind kind = Kind::allocate;
  std::uint64_t address = 0;
  std::int64_t bytes = 0;
  StreamId stream = 0;
};

/// A stretch of reserved memory, as torch.cuda.memory_snapshot() lists them.
struct Segment {
  /// What no block covers is cached.
  struct Block {
    std::uint64_t address = 0;
    std::int64_t bytes = 0;
    std::int64_t requested_bytes = 0;
    bool awaiting_free = false;  ///< Freed, but another stream may still use it.
  };

  std::uint64_t address = 0;
  std::int64_t bytes = 0;
  StreamId stream = 0;
  bool small_pool = false;
  bool expandable = false;
  std::vector<Block> blocks;  ///< By address.
};

/// A model of PyTorch's CUDA caching allocator. It hands out addresses and owns no memory.
class CachingAllocator {
 public:
  struct Block {
    std::uint64_t address = 0;
    std::int64_t bytes = 0;  ///< What "allocated" counts: the rounded request plus any remainder too small to split.
  };

  explicit CachingAllocator(const AllocatorSettings& settings = {}, const DeviceMemory& memory = {});
  CachingAllocator(const CachingAllocator&) = delete;
  CachingAllocator& operator=(const CachingAllocator&) = delete;
  ~CachingAllocator();

  /// No value means out of memory. `bytes` must be positive.
  std::optional<Block> allocate(std::int64_t bytes, StreamId stream = 0);
  /// The same, as an address, if the cache can meet the request. Otherwise it changes nothing.
  std::optional<std::uint64_t> allocate_cached(std::int64_t bytes, StreamId stream);
  [[nodiscard]] bool has_cached(std::int64_t bytes, StreamId stream) const;
  void free(std::uint64_t address);

  /// A private pool, such as a CUDA graph's, shares no memory with others, just as a stream does not. So its blocks are
  /// allocated on this stream. Pool 0 is the ordinary one.
  static constexpr StreamId stream_in_pool(StreamId stream, std::int64_t pool) {
    return stream + (pool * kStreamsInPool);
  }
  static constexpr StreamId kStreamsInPool = StreamId{1} << 16;
  /// Between these two, emptying the cache spares the pool's memory.
  void hold_pool(std::int64_t pool);
  void release_pool(std::int64_t pool);
  /// Takes the cached memory at this address, as when a pool is put back in an earlier state. No value if it is in use.
  std::optional<Block> allocate_at(const Block& block, std::int64_t requested_bytes, StreamId stream);

  /// Marks a block as used on another stream: once freed, it waits for that stream's `complete_stream`.
  void record_stream(std::uint64_t address, StreamId stream);
  /// The work queued so far on `stream` has finished, so the blocks that waited for it can be used again.
  void complete_stream(StreamId stream);
  void complete_all_streams();
  /// A CUDA event has been recorded. Their numbers rise.
  void note_mark(std::int64_t mark);
  /// Only the work queued on `stream` before that mark has finished, so blocks that were freed later go on waiting.
  void complete_until(StreamId stream, std::int64_t mark);

  void empty_cache();
  void set_memory_fraction(double fraction);
  /// Changes two fields of the `DeviceMemory`, as when another process takes memory. Nothing is released.
  void set_available(std::optional<std::int64_t> available_bytes, bool overcommit);
  /// Changes the settings in mid-run, as torch.cuda.memory._set_allocator_settings does.
  /// `per_process_memory_fraction` (as there) and the rule for ties are read only at the start.
  void configure(const AllocatorSettings& settings);

  /// The size of the segment that a request of `bytes` asks the driver for, which out-of-memory messages quote.
  [[nodiscard]] std::int64_t segment_bytes_for(std::int64_t bytes) const;
  /// The most that may be reserved, after any memory fraction. No value: unlimited.
  [[nodiscard]] std::optional<std::int64_t> limit_bytes() const;

  [[nodiscard]] const AllocatorStats& stats() const;
  void reset_peak_stats();
  void reset_accumulated_stats();

  /// Calls `observer` after each change in reserved memory. It must not call back into the allocator.
  void observe_segments(std::function<void(const SegmentEvent&)> observer);
  /// Everything reserved now, by address.
  [[nodiscard]] std::vector<Segment> segments() const;
  /// Puts an unused allocator in the state that `segments` describe, whatever the limit. They come by address, and
  /// keep their order but not their addresses: the result has the new address of each block in turn. A block whose
  /// `bytes` are 0 gets its likeliest size. An empty expandable segment marks where its address range starts.
  std::vector<std::uint64_t> restore(const std::vector<Segment>& segments);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace dryfit
