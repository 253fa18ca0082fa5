#include "core/replay/player.h"

#include <fmt/format.h>

#include <unordered_map>
#include <utility>

#include "dryfit/error.h"

namespace dryfit::history {
namespace {

class Player {
 public:
  Player(const History& history, const Conditions& conditions)
      : history_(history),
        conditions_(conditions),
        allocator_(conditions.settings, {conditions.limit_bytes, conditions.limit_bytes.value_or(0), true}) {}

  Played run() {
    start();
    allocator_.observe_segments([this](const SegmentEvent& event) {
      if (event.kind == SegmentEvent::Kind::allocate || event.kind == SegmentEvent::Kind::map)
        run_.reserved.segment_bytes.push_back(event.bytes);
    });
    for (const Event& event : history_.events) apply(event);
    const AllocatorStats& stats = allocator_.stats();
    run_.allocator = conditions_.settings.text();
    run_.packed_start = conditions_.packed_start;
    run_.reserved.peak_bytes = stats.reserved_bytes.all.peak;
    run_.reserved.final_bytes = stats.reserved_bytes.all.current;
    run_.peak_allocated_bytes = stats.allocated_bytes.all.peak;
    run_.retries = stats.num_alloc_retries;
    return {std::move(run_), misplaced_blocks_};
  }

 private:
  struct Live {
    std::uint64_t address = 0;
    std::optional<StreamId> awaited{};
  };

  void start() {
    if (conditions_.packed_start) {
      // Addresses descend, so this is roughly the order in which the segments came.
      for (auto segment = history_.start.rbegin(); segment != history_.start.rend(); ++segment) {
        for (const Segment::Block& block : segment->blocks)
          allocate(block.address, block.requested_bytes, segment->stream);
      }
    } else {
      const std::vector<std::uint64_t> addresses = allocator_.restore(history_.start);
      auto address = addresses.begin();
      for (const Segment& segment : history_.start) {
        for (const Segment::Block& block : segment.blocks) live_[block.address] = {*address++};
      }
    }
    for (const Segment& segment : history_.start) {
      for (const Segment::Block& block : segment.blocks) {
        if (block.awaiting_free) request_free(block.address);
      }
    }
  }

  void apply(const Event& event) {
    if (event.action == Action::kAlloc) allocate(event.address, event.bytes, event.stream);
    if (event.action == Action::kFreeRequested) request_free(event.address);
    if (event.action == Action::kFreeCompleted) complete_free(event.address);
    if (event.action == Action::kOutOfMemory && conditions_.limit_bytes) try_again(event);
    if (event.releases() && !releasing_ && !(event.forced && conditions_.limit_bytes)) allocator_.empty_cache();
    releasing_ = event.releases();
  }

  void allocate(std::uint64_t recorded, std::int64_t bytes, StreamId stream) {
    const std::int64_t failures = allocator_.stats().num_ooms;
    const std::uint64_t address = allocator_.allocate(bytes, stream).value().address;
    std::uint64_t& earlier = last_address_.try_emplace(recorded, address).first->second;
    misplaced_blocks_ += static_cast<int>(std::exchange(earlier, address) != address);
    if (!live_.emplace(recorded, Live{address}).second) {
      throw Error(
          fmt::format("it allocates {:#x} twice with no free between. Record it with no action skipped", recorded));
    }
    run_.failed_requests += allocator_.stats().num_ooms - failures;
  }

  Live& find(std::uint64_t recorded) {
    const auto found = live_.find(recorded);
    if (found != live_.end()) return found->second;
    throw Error(fmt::format("it frees {:#x}, which is not allocated. Record it with no action skipped", recorded));
  }

  // The block stops counting as allocated now, but stays out of the cache until the history says so: it waits for a
  // stream of its own. Real streams are never negative.
  void request_free(std::uint64_t recorded) {
    Live& block = find(recorded);
    if (block.awaited) return;
    block.awaited = --last_stream_;
    allocator_.record_stream(block.address, *block.awaited);
    allocator_.free(block.address);
  }

  void complete_free(std::uint64_t recorded) {
    const Live& block = find(recorded);
    if (block.awaited) {
      allocator_.complete_stream(*block.awaited);
    } else {
      allocator_.free(block.address);
    }
    live_.erase(recorded);
  }

  // The program never got this block, so the history cannot tell how long it would have lived.
  void try_again(const Event& event) {
    const RecordedOutOfMemory& failure = history_.out_of_memory[failures_seen_++];
    const std::int64_t capacity = conditions_.recorded_capacity ? failure.capacity_bytes : *conditions_.limit_bytes;
    // The cache must first shrink to the card's capacity, or a cached block would count as a success.
    const auto over_capacity = [&] { return allocator_.stats().reserved_bytes.all.current > capacity; };
    if (over_capacity()) allocator_.empty_cache();
    allocator_.set_available(capacity, false);
    const auto block = allocator_.allocate(event.bytes, event.stream);
    if (!block || over_capacity()) ++run_.repeated_out_of_memory;
    if (block) allocator_.free(block->address);
    allocator_.set_available(conditions_.limit_bytes, true);
  }

  const History& history_;
  const Conditions& conditions_;
  CachingAllocator allocator_;
  std::unordered_map<std::uint64_t, Live> live_;
  std::unordered_map<std::uint64_t, std::uint64_t> last_address_;  // The model's, by the recorded one.
  ReplayRun run_;
  std::int64_t misplaced_blocks_ = 0;
  StreamId last_stream_ = 0;
  std::size_t failures_seen_ = 0;
  bool releasing_ = false;
};

}  // namespace

Played play(const History& history, const Conditions& conditions) { return Player(history, conditions).run(); }

}  // namespace dryfit::history
