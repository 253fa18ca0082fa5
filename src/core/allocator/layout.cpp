// The allocator's state as a list of segments, and back.

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/allocator/sizes.h"
#include "core/allocator/state.h"
#include "dryfit/error.h"

namespace dryfit {
namespace {

using allocator::Pool;
using allocator::Span;

bool is_mapped(const Span* span) {
  return span != nullptr && span->use != Span::Use::kUnmapped && span->use != Span::Use::kSpare;
}

Segment describe_from(const Span& first) {
  Segment segment{first.address, 0, first.stream, first.small_pool, first.expandable(), {}};
  for (const Span* span = &first; is_mapped(span); span = span->after) {
    segment.bytes += span->bytes;
    if (span->use == Span::Use::kCached) continue;
    segment.blocks.push_back(
        {span->address, span->bytes, span->requested_bytes, span->use == Span::Use::kAwaitingFree});
  }
  return segment;
}

[[noreturn]] void refuse(const Segment& segment, std::string_view fault) {
  throw Error(fmt::format("the segment at {:#x} {}", segment.address, fault));
}

void check_layout(const std::vector<Segment>& segments) {
  std::uint64_t end = 0;
  for (const Segment& segment : segments) {
    const bool sized =
        segment.bytes >= (segment.expandable ? 0 : 1) && segment.bytes <= allocator::kLargestRequestBytes;
    if (!sized || segment.address > allocator::AddressSpace::kTop) refuse(segment, "has an impossible size or address");
    if (segment.address < end) refuse(segment, "overlaps another");
    end = segment.address;
    for (const Segment::Block& block : segment.blocks) {
      if (block.address < end) refuse(segment, "has blocks that overlap");
      const bool inside = block.requested_bytes > 0 && block.requested_bytes <= segment.bytes &&
                          block.address <= segment.address + (segment.bytes - block.requested_bytes);
      if (!inside) refuse(segment, "has a block that does not fit in it");
      end = block.address + block.requested_bytes;
    }
    end = segment.address + segment.bytes;
  }
}

// Groups the mapped stretches of each expandable address range. An ordinary segment is a group by itself.
std::vector<std::vector<const Segment*>> group_by_range(const std::vector<Segment>& segments, std::int64_t range_bytes,
                                                        const AllocatorSettings& settings) {
  const auto share_range = [&](const Segment& first, const Segment& later) {
    const auto offset = static_cast<std::int64_t>(later.address - first.address);
    return first.expandable && later.expandable && first.stream == later.stream &&
           first.small_pool == later.small_pool && offset < range_bytes &&
           offset % allocator::page_bytes(first.small_pool, settings) == 0;
  };
  std::vector<std::vector<const Segment*>> groups;
  for (const Segment& segment : segments) {
    if (groups.empty() || !share_range(*groups.back().front(), segment)) groups.emplace_back();
    groups.back().push_back(&segment);
  }
  return groups;
}

// Leaves the first `bytes` of a withdrawn span idle, and returns the withdrawn rest.
Span* skip(Pool& pool, Span* span, std::int64_t bytes, Span::Use use) {
  if (bytes == 0) return span;
  Span* rest = pool.split(span, bytes);
  pool.deposit(span, use);
  return rest;
}

// Cuts the blocks of `segment` out of the withdrawn span that stands for it.
std::vector<Span*> cut_blocks(Pool& pool, Span* rest, const Segment& segment, AllocatorSettings settings) {
  settings.expandable_segments = segment.expandable;
  const std::uint64_t shift = rest->address - segment.address;
  std::vector<Span*> spans;
  for (auto block = segment.blocks.begin(); block != segment.blocks.end(); ++block) {
    Span* span =
        skip(pool, rest, static_cast<std::int64_t>(block->address + shift - rest->address), Span::Use::kCached);
    const std::uint64_t next = block + 1 == segment.blocks.end() ? segment.address + segment.bytes : block[1].address;
    const auto room = static_cast<std::int64_t>(next - block->address);
    const std::int64_t rounded = allocator::round_request(block->requested_bytes, settings);
    const std::int64_t likely = allocator::keeps_remainder(room, rounded, settings) ? room : rounded;
    const std::int64_t bytes = block->bytes >= block->requested_bytes ? std::min(block->bytes, room) : likely;
    rest = bytes < span->bytes ? pool.split(span, bytes) : nullptr;
    spans.push_back(span);
  }
  if (rest != nullptr) pool.deposit(rest, Span::Use::kCached);
  return spans;
}

}  // namespace

std::vector<Segment> CachingAllocator::segments() const {
  std::vector<Segment> segments;
  for (const bool small : {true, false}) {
    for (const Span& span : state_->pool(small).spans()) {
      if (is_mapped(&span) && !is_mapped(span.before)) segments.push_back(describe_from(span));
    }
  }
  std::ranges::sort(segments, {}, &Segment::address);
  return segments;
}

std::vector<std::uint64_t> CachingAllocator::restore(const std::vector<Segment>& segments) {
  check_layout(segments);
  allocator::Reserve& reserve = state_->reserve;
  std::map<std::uint64_t, std::uint64_t> moved;
  const auto fill = [&](Pool& pool, Span* span, const Segment& segment) {
    const std::vector<Span*> spans = cut_blocks(pool, span, segment, state_->settings);
    for (std::size_t index = 0; index < spans.size(); ++index) {
      state_->hand_out(spans[index], segment.blocks[index].requested_bytes);
      moved[segment.blocks[index].address] = spans[index]->address;
    }
  };
  const auto groups = group_by_range(segments, reserve.range_bytes(), state_->settings);
  // New addresses descend, so starting from the top keeps the order.
  for (auto group = groups.rbegin(); group != groups.rend(); ++group) {
    const Segment& first = *group->front();
    Pool& pool = state_->pool(first.small_pool);
    if (!first.expandable) {
      fill(pool, reserve.add_segment(pool, first.stream, first.bytes, std::nullopt), first);
      continue;
    }
    const std::int64_t page_bytes = allocator::page_bytes(first.small_pool, state_->settings);
    const auto extent = static_cast<std::int64_t>(group->back()->address - first.address) + group->back()->bytes;
    // The range gets one spare page, so that an unmapped span is always left at its end to cut the next stretch from.
    Span* hole = reserve.add_range(pool, first.stream, extent + page_bytes, page_bytes);
    const std::uint64_t shift = hole->address - first.address;
    for (const Segment* segment : *group) {
      if (segment->bytes == 0) continue;
      const auto gap = static_cast<std::int64_t>(segment->address + shift - hole->address);
      if (segment->bytes % page_bytes != 0) refuse(*segment, "is not made of whole pages");
      if (gap == 0 && hole->before != nullptr) refuse(*segment, "continues the one before it");
      pool.withdraw(hole);
      Span* span = skip(pool, hole, gap, Span::Use::kUnmapped);
      reserve.map(pool, span, segment->bytes);
      hole = span->after;
      fill(pool, span, *segment);
    }
  }
  for (const bool small : {true, false}) state_->pool(small).report_splits(state_->stats);
  std::vector<std::uint64_t> addresses;
  addresses.reserve(moved.size());
  for (const auto& [before, after] : moved) addresses.push_back(after);
  return addresses;
}

}  // namespace dryfit
