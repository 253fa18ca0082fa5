#include "core/analysis/assumed_sizes.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "dryfit/units.h"

namespace dryfit {
namespace {

/// A smaller share of the peak is not worth a sentence.
constexpr std::int64_t kLeastShareOfPeak = 20;

/// What the tensors that are marked with an assumed size do to the peak.
struct MarkedPeaks {
  std::int64_t without_bytes = 0;
  double largest_bytes = 0;           ///< If each were as large as it can be.
  std::vector<std::int64_t> at_peak;  ///< The bytes of each assumed size, at the peak or where memory ran out.
};

MarkedPeaks find_marked_peaks(const Recording& recording, std::size_t peak_event) {
  MarkedPeaks peaks;
  std::vector<std::int64_t> live(recording.assumed_sizes.size());
  std::int64_t unmarked = 0;
  double largest = 0;
  for (std::size_t position = 0; position < recording.events.size(); ++position) {
    const Event& event = recording.events[position];
    if (event.kind == EventKind::allocate || event.kind == EventKind::free) {
      const Allocation& allocation = recording.allocations[event.subject];
      const std::int64_t bytes = event.kind == EventKind::free ? -allocation.block_bytes : allocation.block_bytes;
      // A weight's side can happen to equal the assumed count.
      const Index size = allocation.category <= Category::optimizer ? kNone : allocation.assumed_size;
      const std::int64_t times = size == kNone ? 1 : recording.assumed_sizes[size].most_times;
      // Tokens that are routed otherwise still take their memory, so only a size that errs upwards can be left out.
      (size == kNone || times > 1 ? unmarked : live[size]) += bytes;
      largest += static_cast<double>(bytes) * static_cast<double>(times);
      peaks.without_bytes = std::max(peaks.without_bytes, unmarked);
      peaks.largest_bytes = std::max(peaks.largest_bytes, largest);
    }
    if (position == peak_event) peaks.at_peak = live;
  }
  peaks.at_peak.resize(live.size());
  return peaks;
}

std::string with_line(const Recording& recording, const AssumedSize& size) {
  return size.source == kNone ? size.text : fmt::format("{} ({})", size.text, recording.source_text(size.source));
}

void explain_peak(Estimate& estimate, const Recording& recording, const MarkedPeaks& marked) {
  const std::vector<AssumedSize>& sizes = recording.assumed_sizes;
  const std::int64_t peak = estimate.memory.peak_allocated_bytes;
  const std::int64_t notable = std::max(peak / kLeastShareOfPeak, kMiB);
  const bool was_refused = recording.out_of_memory && recording.out_of_memory->raised;
  const AssumedSize* cause = nullptr;
  std::int64_t without = marked.without_bytes;
  if (was_refused && recording.out_of_memory->assumed_size != kNone) {
    cause = &sizes[recording.out_of_memory->assumed_size];
  } else if (was_refused ? std::reduce(marked.at_peak.begin(), marked.at_peak.end()) > notable
                         : peak - without > notable) {
    cause = &sizes[std::ranges::max_element(marked.at_peak) - marked.at_peak.begin()];
  }
  for (const AssumedSize& size : sizes) {
    const bool is_smaller =
        size.ran_out || (size.usual_peak_bytes > peak - notable && size.least_peak_bytes < peak - notable);
    if (cause == nullptr && size.least_peak_bytes > 0 && is_smaller)
      std::tie(cause, without) = std::pair(&size, size.least_peak_bytes);
  }
  if (cause == nullptr) return;
  estimate.memory.peak_without_assumed_bytes = without;
  estimate.assumed_peak =
      fmt::format("{} rests on an assumption. Without it the peak {} {} allocated. {}",
                  was_refused ? "Running out" : fmt::format("The peak of {}", format_bytes(peak)),
                  was_refused ? "of what ran is" : "is", format_bytes(without), with_line(recording, *cause));
}

}  // namespace

void weigh_assumed_sizes(Estimate& estimate, const Recording& recording, std::vector<Assumption>& assumptions) {
  if (recording.assumed_sizes.empty()) return;
  const MemorySummary& memory = estimate.memory;
  const auto& failure = recording.out_of_memory;
  const bool was_refused = failure && failure->raised && failure->event > 0;
  const MarkedPeaks marked = find_marked_peaks(recording, was_refused ? failure->event - 1 : memory.peak.event);
  explain_peak(estimate, recording, marked);
  const std::int64_t room = memory.spare_bytes.value_or(recording.gpu.memory_bytes - memory.needed_bytes);
  for (const AssumedSize& size : recording.assumed_sizes) {
    const auto largest =
        size.most_times > 1 ? static_cast<std::int64_t>(std::min(marked.largest_bytes, 1e18)) : size.largest_peak_bytes;
    const std::int64_t more = largest - memory.peak_allocated_bytes;
    const bool warns = room >= 0 && more > room;
    if (!warns && more <= std::max(memory.peak_allocated_bytes / kLeastShareOfPeak, kMiB)) continue;
    std::erase(assumptions, Assumption{.text = size.text, .source = size.source});
    const Assumption note{
        .text = fmt::format("{} Real data could add up to {} to the peak.", size.text, format_bytes(more)),
        .source = size.source,
        .warns = warns};
    if (std::ranges::find(assumptions, note) == assumptions.end()) assumptions.push_back(note);
  }
}

}  // namespace dryfit
