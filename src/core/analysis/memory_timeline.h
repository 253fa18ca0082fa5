#pragma once

#include <functional>

#include "dryfit/summary.h"

namespace dryfit {

/// An operation, and the memory at its highest since the operation before. No peak falls between two samples.
struct MemorySample {
  std::size_t event = 0;  ///< The operation; or the last event, for what follows the last operation.
  std::size_t highest_event = 0;
  CategoryBytes bytes;
  std::int64_t allocated_bytes = 0;
  std::int64_t reserved_bytes = 0;
};

/// Visits the samples of the events in `range`, in order.
void sample_memory(const Recording& recording, Step range, const std::function<void(const MemorySample&)>& visit);

}  // namespace dryfit
