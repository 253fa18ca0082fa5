#pragma once

#include <c10/core/Storage.h>

#include <cstdint>
#include <limits>
#include <optional>

#include "dryfit/allocator_settings.h"
#include "dryfit/recording.h"

// Counts CPU tensors, since torch's own CPU allocator keeps no statistics outside a profiler's recording. The count
// serves either a measurement or a virtual GPU, one at a time. Any thread may use it, without a DeviceLock.
namespace dryfit {

/// Counts for a measurement, while it lives.
class HostLedger {
 public:
  static constexpr std::int64_t kUnlimited = std::numeric_limits<std::int64_t>::max();

  /// Going over `limit_bytes` is refused, as at the end of a GPU's memory. Linux would grant the request, and kill the
  /// process later.
  explicit HostLedger(std::int64_t limit_bytes = kUnlimited);
  HostLedger(const HostLedger&) = delete;
  HostLedger& operator=(const HostLedger&) = delete;
  ~HostLedger();

  /// Makes it notice when this older storage is freed, which then lowers `live_bytes`, perhaps below zero.
  void adopt(const c10::Storage& storage);

  [[nodiscard]] std::int64_t live_bytes() const;
  [[nodiscard]] std::int64_t peak_bytes() const;
  void reset_peak();
  [[nodiscard]] bool holds(void* data) const;
  /// Bytes from before it was made, which the totals that a profiler is told should include.
  void set_older_bytes(std::int64_t bytes);
};

namespace device {

class Installation;

/// Counts the host memory that a real run's tensors would take, for `recording.host`.
void install_host_allocator(Installation& installation, Recording& recording);
/// The figures so far. No value if a measurement or another library has the CPU's allocator.
std::optional<HostMemory> host_memory();
/// What is held now, and from now on, belongs to the steps.
void begin_steps_on_host();
/// Counts a tensor of the program's that was made among dryfit's own, which are not counted.
void count_on_host(const c10::Storage& storage);

/// As torch's pinned allocator does, the count rounds up to a power of two, and keeps the block once it is freed.
void* allocate_pinned(std::size_t bytes, const AllocatorSettings& settings);
void free_on_host(void* data);

}  // namespace device
}  // namespace dryfit
