#include "measure/profile/gpu_watch.h"

#include <ATen/DeviceAccelerator.h>

#include <algorithm>

#include "measure/memory_counter.h"
#include "measure/real_machine.h"

namespace dryfit::profiling {

void GpuWatch::open_window() {
  for (const c10::Device gpu : gpus_in_use()) {
    if (with_peaks_) at::accelerator::resetPeakStats(gpu.index());
    uses_[gpu.index()].allocations_before =
        at::accelerator::getDeviceStats(gpu.index()).allocation[kAllPools].allocated;
  }
}

void GpuWatch::close_window() {
  for (const c10::Device gpu : gpus_in_use()) {
    const auto stats = at::accelerator::getDeviceStats(gpu.index());
    Use& use = uses_[gpu.index()];
    use.allocations += stats.allocation[kAllPools].allocated - use.allocations_before;
    use.peak_bytes = std::max(use.peak_bytes, stats.allocated_bytes[kAllPools].peak);
  }
}

std::optional<c10::Device> GpuWatch::busiest() const {
  const auto most = std::ranges::max_element(uses_, {}, [](const auto& entry) { return entry.second.allocations; });
  if (most == uses_.end() || most->second.allocations == 0) return std::nullopt;
  return c10::Device(at::kCUDA, most->first);
}

std::int64_t GpuWatch::peak_bytes(c10::Device gpu) const {
  const auto found = uses_.find(gpu.index());
  return found == uses_.end() ? 0 : found->second.peak_bytes;
}

}  // namespace dryfit::profiling
