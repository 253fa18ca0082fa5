#include "core/analysis/memory_timeline.h"

#include <optional>

#include "core/analysis/analysis.h"

namespace dryfit {

void sample_memory(const Recording& recording, Step range, const std::function<void(const MemorySample&)>& visit) {
  const std::vector<Category> categories = categorize(recording);
  MemorySample now;
  std::optional<MemorySample> highest;
  for (std::size_t position = 0; position < range.end; ++position) {
    const Event& event = recording.events[position];
    const bool allocates = event.kind == EventKind::allocate;
    if (allocates || event.kind == EventKind::free) {
      const std::int64_t change = recording.allocations[event.subject].block_bytes * (allocates ? 1 : -1);
      now.bytes[categories[event.subject]] += change;
      now.allocated_bytes += change;
    }
    if (allocates || event.kind == EventKind::empty_cache) now.reserved_bytes = event.value;
    if (position < range.begin) continue;
    now.highest_event = position;
    if (allocates && (!highest || now.allocated_bytes > highest->allocated_bytes)) highest = now;
    if (event.kind != EventKind::operation && position + 1 < range.end) continue;
    MemorySample sample = highest.value_or(now);
    sample.event = position;
    visit(sample);
    highest.reset();
  }
}

}  // namespace dryfit
