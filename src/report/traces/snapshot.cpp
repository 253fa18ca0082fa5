// A Recording does not list the allocator's segments, so its requests are played through the allocator again.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <unordered_map>

#include "core/analysis/analysis.h"
#include "dryfit/caching_allocator.h"
#include "dryfit/error.h"
#include "report/traces/pickle_writer.h"
#include "report/traces/traces.h"

namespace dryfit {
namespace {

AllocatorSettings recorded_settings(const Recording& recording) {
  AllocatorSettings settings = AllocatorSettings::parse(recording.allocator_settings);
  settings.ties_by_address = recording.allocator_ties_by_address;
  settings.ties_by_block = recording.allocator_ties_by_block;
  return settings;
}

DeviceMemory recorded_memory(const Recording& recording) {
  DeviceMemory memory{.total_bytes = recording.memory_limit_bytes.value_or(recording.gpu.memory_bytes),
                      .overcommit = true};
  if (recording.memory_limit_bytes) {
    memory.available_bytes = std::max<std::int64_t>(*recording.memory_limit_bytes - recording.gpu.context_bytes, 0);
  }
  return memory;
}

// The viewer does sums on addresses as doubles, so they move down to where a real GPU's are.
std::int64_t shown_address(std::uint64_t address) {
  return static_cast<std::int64_t>(address & ((std::uint64_t{1} << 47U) - 1));
}

class SnapshotWriter {
 public:
  explicit SnapshotWriter(const Recording& recording)
      : recording_(recording),
        categories_(categorize(recording)),
        allocator_(recorded_settings(recording), recorded_memory(recording)),
        addresses_(recording.allocations.size()) {
    allocator_.observe_segments([this](const SegmentEvent& event) {
      constexpr std::array kActions = {"segment_alloc", "segment_free", "segment_map", "segment_unmap"};
      add_entry(kActions.at(static_cast<std::size_t>(event.kind)), event.address, event.bytes, event.stream, nullptr);
    });
  }

  std::string write() {
    pickle_.begin_dict();
    pickle_.add("device_traces");
    pickle_.begin_list();
    pickle_.begin_list();
    const auto& failure = recording_.out_of_memory;
    for (std::size_t position = 0; position <= recording_.events.size(); ++position) {
      if (failure && failure->raised && failure->event == position) add_failure(failure->requested_bytes);
      if (position < recording_.events.size()) play(recording_.events[position]);
    }
    pickle_.end_list();
    pickle_.end_list();
    pickle_.add("segments");
    pickle_.begin_list();
    for (const Segment& segment : allocator_.segments()) add_segment(segment);
    pickle_.end_list();
    pickle_.add("allocator_settings");
    pickle_.begin_dict();
    pickle_.add_all("PYTORCH_CUDA_ALLOC_CONF", recording_.allocator_settings);
    pickle_.end_dict();
    pickle_.end_dict();
    return pickle_.finish();
  }

 private:
  void play(const Event& event) {
    switch (event.kind) {
      case EventKind::allocate:
        return allocate(event);
      case EventKind::free:
        return release(addresses_[event.subject]);
      case EventKind::empty_cache:
        return allocator_.empty_cache();
      case EventKind::record_stream:
        if (live_.contains(addresses_[event.subject]))
          allocator_.record_stream(addresses_[event.subject], event.stream);
        return;
      case EventKind::release_pool:
        return allocator_.release_pool(event.value);
      case EventKind::mark:
        return allocator_.note_mark(event.value);
      case EventKind::completed:
      case EventKind::synchronize:
        if (event.value > 0) return allocator_.complete_until(event.stream, event.value);
        return event.stream == kNone ? allocator_.complete_all_streams() : allocator_.complete_stream(event.stream);
      default:
        return;
    }
  }

  [[nodiscard]] std::int64_t requested_by(const Event& made) const {
    return std::max<std::int64_t>(recording_.allocations[made.subject].requested_bytes, 1);
  }

  void allocate(const Event& event) {
    const Allocation& recorded = recording_.allocations[event.subject];
    const StreamId stream = CachingAllocator::stream_in_pool(event.stream, recorded.pool);
    std::optional<CachingAllocator::Block> block;
    if (recorded.pool != 0 && recorded.block_bytes >= requested_by(event)) {
      allocator_.hold_pool(recorded.pool);
      block = allocator_.allocate_at({recorded.address, recorded.block_bytes}, requested_by(event), stream);
    }
    if (!block) block = allocator_.allocate(requested_by(event), stream);
    if (!block) throw Error("Cannot make a snapshot: the allocator refuses a request that the Recording says it met.");
    addresses_[event.subject] = block->address;
    live_[block->address] = &event;
    add_entry("alloc", block->address, requested_by(event), event.stream, &event);
  }

  void release(std::uint64_t& address) {
    const Event& made = *live_.extract(address).mapped();
    for (const char* action : {"free_requested", "free_completed"}) {
      add_entry(action, address, requested_by(made), made.stream, &made);
    }
    allocator_.free(std::exchange(address, 0));
  }

  void add_entry(std::string_view action, std::uint64_t address, std::int64_t bytes, StreamId stream,
                 const Event* made) {
    pickle_.begin_dict();
    pickle_.add_all("action", action, "addr", shown_address(address), "size", bytes, "stream", stream);
    add_frames(made);
    pickle_.end_dict();
  }

  // A real allocator releases its cache before it gives up.
  void add_failure(std::int64_t bytes) {
    allocator_.empty_cache();
    const std::int64_t reserved = allocator_.stats().reserved_bytes.all.current;
    pickle_.begin_dict();
    pickle_.add_all("action", "oom", "size", bytes, "stream", 0, "device_free",
                    std::max<std::int64_t>(allocator_.limit_bytes().value_or(0) - reserved, 0));
    add_frames(nullptr);
    pickle_.end_dict();
  }

  void add_frame(std::string_view file, int line, std::string_view name) {
    pickle_.begin_dict();
    pickle_.add_all("filename", file, "line", line, "name", name);
    pickle_.end_dict();
  }

  /// What the block holds, the line that made it, and the modules around that line: innermost first.
  void add_frames(const Event* made) {
    pickle_.add("frames");
    if (made == nullptr) {
      pickle_.begin_list();
      return pickle_.end_list();
    }
    const Allocation& allocation = recording_.allocations[made->subject];
    const Category category = categories_[made->subject];
    const auto [stack, is_new] =
        stacks_.try_emplace({static_cast<Index>(category), allocation.name, allocation.operation, allocation.tensor,
                             made->source, made->module});
    if (!is_new) return pickle_.repeat(stack->second);
    pickle_.begin_list();
    const Index name = allocation.name != kNone ? allocation.name : allocation.operation;
    add_frame(
        to_string(category), 0,
        fmt::format("{} {}", name == kNone ? "" : recording_.names[name], recording_.tensor_text(allocation.tensor)));
    if (made->source != kNone) {
      const SourceLine& source = recording_.sources[made->source];
      add_frame(source.file, source.line, source.function);
    }
    for (Index module = made->module; module != kNone; module = recording_.modules[module].parent) {
      add_frame(recording_.module_name(module), 0, recording_.modules[module].type);
    }
    pickle_.end_list();
    stack->second = pickle_.remember();
  }

  void add_block(std::uint64_t address, std::uint64_t end, const Event* made) {
    if (address == end) return;
    pickle_.begin_dict();
    pickle_.add_all("address", shown_address(address), "size", static_cast<std::int64_t>(end - address),
                    "requested_size", made != nullptr ? requested_by(*made) : 0, "state",
                    made != nullptr ? "active_allocated" : "inactive");
    add_frames(made);
    pickle_.end_dict();
  }

  void add_segment(const Segment& segment) {
    pickle_.begin_dict();
    pickle_.add_all("device", 0, "address", shown_address(segment.address), "total_size", segment.bytes, "stream",
                    segment.stream, "segment_type", segment.small_pool ? "small" : "large", "segment_pool_id", 0);
    pickle_.add(0);
    pickle_.pair();
    pickle_.add("is_expandable");
    pickle_.flag(segment.expandable);
    add_frames(nullptr);
    pickle_.add("blocks");
    pickle_.begin_list();
    std::uint64_t end = segment.address;
    std::int64_t allocated = 0;
    std::int64_t requested = 0;
    for (const Segment::Block& block : segment.blocks) {
      if (block.awaiting_free) continue;
      add_block(end, block.address, nullptr);
      end = block.address + block.bytes;
      add_block(block.address, end, live_.at(block.address));
      allocated += block.bytes;
      requested += block.requested_bytes;
    }
    add_block(end, segment.address + segment.bytes, nullptr);
    pickle_.end_list();
    pickle_.add_all("allocated_size", allocated, "active_size", allocated, "requested_size", requested);
    pickle_.end_dict();
  }

  const Recording& recording_;
  std::vector<Category> categories_;
  CachingAllocator allocator_;
  PickleWriter pickle_;
  std::vector<std::uint64_t> addresses_;  ///< By allocation; 0 unless it is live.
  std::unordered_map<std::uint64_t, const Event*> live_;
  std::map<std::array<Index, 6>, std::uint32_t> stacks_;
};

}  // namespace

std::string to_snapshot(const Recording& recording) { return SnapshotWriter(recording).write(); }

}  // namespace dryfit
