#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <map>
#include <optional>

namespace dryfit::profiling {

/// Reads every GPU's allocator around some windows of time. A timeable chooses its GPU without saying which.
class GpuWatch {
 public:
  /// `with_peaks` resets the peaks that the allocators keep.
  explicit GpuWatch(bool with_peaks) : with_peaks_(with_peaks) {}

  void open_window();
  void close_window();

  /// The GPU that allocated most often in the windows, if any did.
  [[nodiscard]] std::optional<c10::Device> busiest() const;
  [[nodiscard]] std::int64_t peak_bytes(c10::Device gpu) const;

 private:
  struct Use {
    std::int64_t allocations_before = 0;
    std::int64_t allocations = 0;
    std::int64_t peak_bytes = 0;
  };

  bool with_peaks_;
  std::map<c10::DeviceIndex, Use> uses_;
};

}  // namespace dryfit::profiling
