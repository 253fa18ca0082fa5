#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <unordered_map>

#include "dryfit/allocator_settings.h"
#include "dryfit/recording.h"

namespace dryfit::device {

/// Counts the host memory that a real run's tensors would take. Any thread may use it, without a DeviceLock.
class HostMemoryLedger {
 public:
  static HostMemoryLedger& instance();

  /// Counts from nothing. Older blocks are ignored when they are freed.
  void start();
  std::optional<HostMemory> stop();
  /// No value while it is stopped.
  std::optional<HostMemory> figures();
  /// What is held now, and from now on, belongs to the steps.
  void begin_steps();

  void add(const void* data, std::int64_t bytes);
  /// As torch's pinned allocator does, it rounds up to a power of two, and keeps the block once it is freed.
  void add_pinned(const void* data, std::int64_t bytes, const AllocatorSettings& settings);
  void remove(const void* data);

 private:
  struct Block {
    std::int64_t bytes = 0;
    bool is_pinned = false;
    bool is_cached = false;
  };

  void note_peaks();

  std::mutex mutex_;
  std::optional<HostMemory> figures_;
  std::unordered_map<const void*, Block> blocks_;
  std::multiset<std::int64_t> cached_;  ///< The sizes of the pinned blocks that are free.
  std::int64_t pageable_bytes_ = 0;
  std::int64_t pinned_bytes_ = 0;
};

}  // namespace dryfit::device
