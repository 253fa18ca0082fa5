#include "core/replay/history.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "base/files.h"
#include "base/text.h"
#include "core/allocator/address_space.h"
#include "core/allocator/sizes.h"
#include "dryfit/error.h"

namespace dryfit::history {
namespace {

void place_blocks(History& history, const Layout& layout) {
  auto segments = layout.segments;
  for (const auto& [address, block] : layout.blocks) {
    const auto above = segments.upper_bound(address);
    if (above == segments.begin()) throw Error(fmt::format("its block at {:#x} lies in no segment", address));
    std::prev(above)->second.blocks.push_back(block);
  }
  for (auto& [address, segment] : segments) history.start.push_back(std::move(segment));
}

// Events do not name their pool. An ordinary segment's size gives it away; for an expandable one, the nearest request
// does.
void tell_pools(History& history) {
  std::map<std::uint64_t, bool> small_at;
  if (std::ranges::any_of(history.start, &Segment::expandable)) {
    for (const Event& event : history.events) {
      if (event.action == Action::kAlloc) small_at.emplace(event.address, allocator::is_small(event.bytes));
    }
  }
  for (Segment& segment : history.start) {
    if (!segment.expandable) {
      segment.small_pool = segment.bytes == allocator::kSmallSegmentBytes;
    } else if (!segment.blocks.empty()) {
      segment.small_pool = allocator::is_small(segment.blocks.front().requested_bytes);
    } else if (segment.bytes % history.settings.large_segment_bytes != 0) {
      segment.small_pool = true;
    } else if (!small_at.empty()) {
      const auto above = small_at.lower_bound(segment.address);
      const bool below_is_nearer =
          above == small_at.end() ||
          (above != small_at.begin() && above->first >= segment.address + segment.bytes &&
           segment.address - std::prev(above)->first < above->first - segment.address - segment.bytes);
      segment.small_pool = (below_is_nearer ? std::prev(above) : above)->second;
    }
  }
}

// An expandable range may start with unmapped pages, which show only when they are mapped later.
void mark_range_starts(History& history) {
  std::map<std::uint64_t, StreamId> mapped;
  for (const Event& event : history.events) {
    if (event.action == Action::kSegmentMap) mapped.emplace(event.address, event.stream);
  }
  std::vector<Segment> marked;
  for (Segment& segment : history.start) {
    const Segment* below = marked.empty() ? nullptr : &marked.back();
    // An address range is longer than the peak reserved, so pages within that distance belong to the same range.
    const std::uint64_t nearest =
        segment.address - std::min<std::uint64_t>(segment.address, history.reserved.peak_bytes);
    const std::uint64_t end_below = below == nullptr ? 0 : below->address + below->bytes;
    const bool first_in_range = below == nullptr || !below->expandable || below->stream != segment.stream ||
                                below->small_pool != segment.small_pool;
    const std::int64_t page_bytes = allocator::page_bytes(segment.small_pool, history.settings);
    auto page = mapped.lower_bound(std::max(nearest, end_below));
    for (; segment.expandable && first_in_range && page != mapped.end() && page->first < segment.address; ++page) {
      if (page->second != segment.stream || (segment.address - page->first) % page_bytes != 0) continue;
      marked.push_back({page->first, 0, segment.stream, segment.small_pool, true, {}});
      break;
    }
    marked.push_back(std::move(segment));
  }
  history.start = std::move(marked);
}

// Returns what was reserved before each event.
std::vector<std::int64_t> follow_reserved(History& history) {
  std::int64_t bytes = 0;
  for (const Segment& segment : history.start) bytes = checked_size(bytes + segment.bytes);
  ReservedMemory& reserved = history.reserved;
  reserved.peak_bytes = bytes;
  std::vector<std::int64_t> before;
  before.reserve(history.events.size());
  for (const Event& event : history.events) {
    before.push_back(bytes);
    if (event.reserves()) {
      bytes = checked_size(bytes + event.bytes);
      reserved.segment_bytes.push_back(event.bytes);
    }
    if (event.releases()) bytes -= event.bytes;
    if (bytes < 0) throw Error("it releases more memory than it reserves. Record it again");
    reserved.peak_bytes = std::max(reserved.peak_bytes, bytes);
  }
  reserved.final_bytes = bytes;
  return before;
}

// The most that a request can ask of the driver.
std::int64_t most_asked(std::int64_t bytes, const AllocatorSettings& settings) {
  const std::int64_t rounded = allocator::round_request(bytes, settings);
  if (!settings.expandable_segments) return allocator::segment_bytes(rounded, settings);
  return round_up(rounded, allocator::page_bytes(allocator::is_small(rounded), settings));
}

void note_out_of_memory(History& history, const std::vector<std::int64_t>& reserved_before) {
  bool bounded = false;
  for (std::size_t index = 0; index < history.events.size(); ++index) {
    const Event& event = history.events[index];
    if (event.action != Action::kOutOfMemory) continue;
    // With room left on the card, a memory fraction must have refused the request, and the free bytes tell nothing.
    const bool known = event.device_free_bytes && *event.device_free_bytes < most_asked(event.bytes, history.settings) +
                                                                                 allocator::kSegmentUnitBytes;
    const std::int64_t reserved = reserved_before[index];
    history.out_of_memory.push_back(
        {event.bytes, reserved, known ? reserved + *event.device_free_bytes : history.reserved.peak_bytes});
    bounded |= !known;
  }
  if (!bounded) return;
  history.assumptions.push_back(fmt::format(
      "The history does not tell the limit at which memory ran out. The most it ever reserved, {}, stands in; the true "
      "limit may be higher.",
      format_bytes(history.reserved.peak_bytes)));
}

// A history does not tell empty_cache() from a forced release. A forced one comes just before a request that
// would otherwise have set a new peak.
void mark_forced_releases(History& history, const std::vector<std::int64_t>& reserved_before) {
  std::vector<Event>& events = history.events;
  const auto is_request = [](const Event& event) { return !event.releases() && !event.reserves(); };
  for (auto first = events.begin();
       (first = std::find_if(first, events.end(), std::mem_fn(&Event::releases))) != events.end();) {
    const auto request = std::find_if(first, events.end(), is_request);
    if (request == events.end()) return;
    const std::int64_t wanted = reserved_before[first - events.begin()] + most_asked(request->bytes, history.settings);
    const bool pressed = wanted > history.reserved.peak_bytes || history.settings.garbage_collection_threshold > 0;
    const bool forced = request->action == Action::kOutOfMemory ||
                        (request->action == Action::kAlloc && request[-1].reserves() && pressed);
    for (; first != request; ++first) first->forced = forced && first->releases();
  }
}

}  // namespace

std::optional<Action> action_named(std::string_view name) {
  static const std::map<std::string_view, Action> actions = {{"alloc", Action::kAlloc},
                                                             {"free_requested", Action::kFreeRequested},
                                                             {"free_completed", Action::kFreeCompleted},
                                                             {"segment_alloc", Action::kSegmentAlloc},
                                                             {"segment_free", Action::kSegmentFree},
                                                             {"segment_map", Action::kSegmentMap},
                                                             {"segment_unmap", Action::kSegmentUnmap},
                                                             {"oom", Action::kOutOfMemory}};
  const auto found = actions.find(name);
  return found == actions.end() ? std::nullopt : std::optional(found->second);
}

std::uint64_t checked_address(std::int64_t address) {
  if (static_cast<std::uint64_t>(address) <= allocator::AddressSpace::kTop) return address;
  throw Error(fmt::format("it holds the impossible address {}", address));
}

std::int64_t checked_size(std::int64_t bytes) {
  if (bytes > 0 && bytes <= allocator::kLargestRequestBytes) return bytes;
  throw Error(fmt::format("it holds the impossible size {}", bytes));
}

void Layout::add(const Segment& segment) {
  if (!segments.emplace(segment.address, segment).second)
    throw Error(fmt::format("it lists the segment at {:#x} twice", segment.address));
}

void Layout::add(const Segment::Block& block) {
  if (!blocks.emplace(block.address, block).second)
    throw Error(fmt::format("it lists the block at {:#x} twice", block.address));
}

void complete(History& history, const Layout& start) {
  place_blocks(history, start);
  tell_pools(history);
  const std::vector<std::int64_t> reserved_before = follow_reserved(history);
  mark_range_starts(history);
  note_out_of_memory(history, reserved_before);
  mark_forced_releases(history, reserved_before);
}

History read_history(const std::filesystem::path& file, std::optional<int> device) {
  const std::string text = read_text_file(file);  // It leaves a pickle as it is.
  const std::string name = printable(file.string());
  try {
    if (text.starts_with('\x80')) return read_snapshot(text, device);
    if (!trim(text).starts_with('{')) {
      throw Error(fmt::format("it is {}. Give a file from torch.cuda.memory._dump_snapshot, or a trace of JSON lines",
                              trim(text).empty() ? "empty" : "not a memory snapshot"));
    }
    if (device.value_or(0) != 0) throw UsageError("a trace holds only one device. Leave out --device");
    return read_trace(text);
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("Cannot replay {}: {}.", name, error.what()));
  } catch (const Error& error) {
    throw Error(fmt::format("Cannot read {}: {}.", name, error.what()));
  }
}

}  // namespace dryfit::history
