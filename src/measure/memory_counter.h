#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <optional>

#include "device/memory/host_ledger.h"

namespace dryfit {

/// The index of the total in a device allocator's statistics.
inline constexpr auto kAllPools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);

/// What a device's allocator has handed out since this was made, less what has come back. One may live at a time.
class MemoryCounter {
 public:
  /// The limit applies to the CPU alone.
  explicit MemoryCounter(c10::Device device, std::int64_t limit_bytes = HostLedger::kUnlimited);

  /// Has the freeing of an older storage counted, as a GPU's allocator does unasked.
  void adopt(const c10::Storage& storage);

  [[nodiscard]] std::int64_t live_bytes() const;
  [[nodiscard]] std::int64_t peak_bytes() const;

 private:
  c10::Device device_;
  std::optional<HostLedger> host_;
  std::int64_t start_bytes_ = 0;
};

}  // namespace dryfit
