#include "dryfit/caching_allocator.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/allocator/counters.h"
#include "core/allocator/sizes.h"
#include "core/allocator/state.h"
#include "dryfit/error.h"

namespace dryfit {
namespace {

using allocator::add;
using allocator::Span;

void check_request(std::int64_t bytes) {
  if (bytes > 0 && bytes <= allocator::kLargestRequestBytes) return;
  throw Error(fmt::format("Cannot allocate {} bytes: a request must be between 1 B and 65,536 TiB. Check the shapes.",
                          format_count(bytes)));
}

// Live bytes stay below the top of the address space, so this leaves room for every free to come, which must not throw.
void check_totals(const AllocatorStats& stats) {
  constexpr auto kLargestTotal = static_cast<std::int64_t>(allocator::AddressSpace::kTop / 4 * 3);
  for (const PoolCounters* bytes : {&stats.active_bytes, &stats.reserved_bytes, &stats.inactive_split_bytes}) {
    if (bytes->all.allocated < kLargestTotal) continue;
    throw Error("The allocations add up to more bytes than can be counted. Check the batch size and shapes.");
  }
}

}  // namespace

Span* CachingAllocator::State::take_cached(Pool& from, StreamId stream, std::int64_t bytes) {
  if (collects_garbage()) from.tick();
  Span* span = from.best_fit(stream, bytes, settings.expandable_segments);
  if (span == nullptr || !allocator::may_serve(span->bytes, bytes, settings)) return nullptr;
  from.withdraw(span);
  return span;
}

Span* CachingAllocator::State::ask_driver(Pool& from, StreamId stream, std::int64_t bytes, bool within_limit) {
  const std::int64_t segment_bytes = allocator::segment_bytes(bytes, settings);
  // PyTorch tests the fraction against an ordinary segment's size, even when it will map pages instead.
  if (within_limit && fraction_bytes && stats.reserved_bytes.all.current + segment_bytes > *fraction_bytes) {
    return nullptr;
  }
  const auto limit = within_limit ? memory.available_bytes : std::nullopt;
  if (!settings.expandable_segments) return reserve.add_segment(from, stream, segment_bytes, limit);
  return reserve.expand(from, stream, bytes, allocator::page_bytes(from.small(), settings), limit);
}

// throw_on_cudamalloc_oom fails a request without releasing the cache, unless a fraction has turned it down first.
bool CachingAllocator::State::rejects(std::int64_t bytes) const {
  if (!settings.throw_on_cudamalloc_oom || memory.total_bytes == 0) return false;
  const std::int64_t wanted = stats.reserved_bytes.all.current + allocator::segment_bytes(bytes, settings);
  if (fraction_bytes && wanted > *fraction_bytes) return false;
  return static_cast<double>(wanted) > settings.per_process_memory_fraction * static_cast<double>(memory.total_bytes);
}

Span* CachingAllocator::State::take_new(Pool& from, StreamId stream, std::int64_t bytes) {
  if (collects_garbage()) collect_garbage();
  if (rejects(bytes)) {
    ++stats.num_oom_rejections;
    if (!memory.overcommit) return nullptr;
    ++stats.num_ooms;
    return ask_driver(from, stream, bytes, false);
  }
  if (Span* span = ask_driver(from, stream, bytes, true)) return span;
  if (release_oversize(from, stream, bytes)) {
    if (Span* span = ask_driver(from, stream, bytes, true)) return span;
  }
  release_everything();
  ++stats.num_alloc_retries;
  if (Span* span = ask_driver(from, stream, bytes, true)) return span;
  ++stats.num_ooms;
  return memory.overcommit ? ask_driver(from, stream, bytes, false) : nullptr;
}

void CachingAllocator::State::hand_out(Span* span, std::int64_t requested_bytes) {
  const bool small = span->small_pool;
  span->requested_bytes = requested_bytes;
  allocated.emplace(span->address, span);
  add(stats.allocation, small, 1);
  add(stats.allocated_bytes, small, span->bytes);
  add(stats.active, small, 1);
  add(stats.active_bytes, small, span->bytes);
  add(stats.requested_bytes, small, requested_bytes);
  pool(small).report_splits(stats);
}

void CachingAllocator::State::cut_and_hand_out(Span* span, std::int64_t rounded_bytes, std::int64_t requested_bytes) {
  Pool& from = pool(span->small_pool);
  if (!allocator::keeps_remainder(span->bytes, rounded_bytes, settings))
    from.deposit(from.split(span, rounded_bytes), Span::Use::kCached);
  hand_out(span, requested_bytes);
}

void CachingAllocator::State::recycle(Span* span) {
  const bool small = span->small_pool;
  add(stats.active, small, -1);
  add(stats.active_bytes, small, -span->bytes);
  add(stats.requested_bytes, small, -span->requested_bytes);
  pool(small).deposit(span, Span::Use::kCached);
  pool(small).report_splits(stats);
}

Span* CachingAllocator::State::allocated_span(std::uint64_t address) const {
  const auto found = allocated.find(address);
  if (found != allocated.end()) return found->second;
  throw Error(
      fmt::format("No block is allocated at {:#x}. Use an address from allocate(), before its free().", address));
}

void CachingAllocator::State::complete_stream(StreamId stream, std::int64_t mark) {
  auto& waiting = awaiting[stream];
  auto next = waiting.begin();
  for (; next != waiting.end() && next->first < mark; ++next) {
    std::erase(next->second->other_streams, stream);
    if (next->second->other_streams.empty()) recycle(next->second);
  }
  waiting.erase(waiting.begin(), next);
  if (waiting.empty()) awaiting.erase(stream);
}

void CachingAllocator::State::complete_all_streams() {
  while (!awaiting.empty()) complete_stream(awaiting.begin()->first);
}

CachingAllocator::CachingAllocator(const AllocatorSettings& settings, const DeviceMemory& memory)
    : state_(std::make_unique<State>(settings, memory)) {
  set_memory_fraction(settings.per_process_memory_fraction);
}

CachingAllocator::~CachingAllocator() = default;

std::optional<CachingAllocator::Block> CachingAllocator::allocate(std::int64_t bytes, StreamId stream) {
  check_request(bytes);
  check_totals(state_->stats);
  const std::int64_t rounded = allocator::round_request(bytes, state_->settings);
  allocator::Pool& pool = state_->pool(allocator::is_small(rounded));
  Span* span = state_->take_cached(pool, stream, rounded);
  if (span == nullptr) span = state_->take_new(pool, stream, rounded);
  if (span == nullptr) return std::nullopt;
  state_->cut_and_hand_out(span, rounded, bytes);
  return Block{span->address, span->bytes};
}

bool CachingAllocator::has_cached(std::int64_t bytes, StreamId stream) const {
  const AllocatorSettings& settings = state_->settings;
  const std::int64_t rounded = allocator::round_request(bytes, settings);
  const Span* span = state_->pool(allocator::is_small(rounded)).best_fit(stream, rounded, settings.expandable_segments);
  return span != nullptr && allocator::may_serve(span->bytes, rounded, settings);
}

std::optional<std::uint64_t> CachingAllocator::allocate_cached(std::int64_t bytes, StreamId stream) {
  check_request(bytes);
  check_totals(state_->stats);
  const std::int64_t rounded = allocator::round_request(bytes, state_->settings);
  Span* span = state_->take_cached(state_->pool(allocator::is_small(rounded)), stream, rounded);
  if (span == nullptr) return std::nullopt;
  state_->cut_and_hand_out(span, rounded, bytes);
  return span->address;
}

std::optional<CachingAllocator::Block> CachingAllocator::allocate_at(const Block& block, std::int64_t requested_bytes,
                                                                     StreamId stream) {
  allocator::Pool& pool =
      state_->pool(allocator::is_small(allocator::round_request(requested_bytes, state_->settings)));
  Span* span = pool.cached_around(stream, block.address, block.bytes);
  if (span == nullptr) return std::nullopt;
  pool.withdraw(span);
  if (span->address < block.address) {
    span = pool.split(span, static_cast<std::int64_t>(block.address - span->address));
    pool.deposit(span->before, Span::Use::kCached);
  }
  if (span->bytes > block.bytes) pool.deposit(pool.split(span, block.bytes), Span::Use::kCached);
  state_->hand_out(span, requested_bytes);
  return block;
}

void CachingAllocator::hold_pool(std::int64_t pool) { state_->held_pools.insert(pool); }
void CachingAllocator::release_pool(std::int64_t pool) { state_->held_pools.erase(pool); }

void CachingAllocator::free(std::uint64_t address) {
  Span* span = state_->allocated_span(address);
  state_->allocated.erase(address);
  add(state_->stats.allocation, span->small_pool, -1);
  add(state_->stats.allocated_bytes, span->small_pool, -span->bytes);
  if (span->other_streams.empty()) return state_->recycle(span);
  span->use = Span::Use::kAwaitingFree;
  for (const StreamId stream : span->other_streams) state_->awaiting[stream].emplace_back(state_->last_mark, span);
}

void CachingAllocator::record_stream(std::uint64_t address, StreamId stream) {
  Span* span = state_->allocated_span(address);
  if (stream != span->stream && std::ranges::count(span->other_streams, stream) == 0) {
    span->other_streams.push_back(stream);
  }
}

void CachingAllocator::complete_stream(StreamId stream) { state_->complete_stream(stream); }
void CachingAllocator::complete_all_streams() { state_->complete_all_streams(); }
void CachingAllocator::note_mark(std::int64_t mark) { state_->last_mark = mark; }
void CachingAllocator::complete_until(StreamId stream, std::int64_t mark) { state_->complete_stream(stream, mark); }
void CachingAllocator::empty_cache() { state_->release_everything(); }
void CachingAllocator::configure(const AllocatorSettings& settings) { state_->settings = settings; }

void CachingAllocator::set_available(std::optional<std::int64_t> available_bytes, bool overcommit) {
  state_->memory.available_bytes = available_bytes;
  state_->memory.overcommit = overcommit;
}

void CachingAllocator::set_memory_fraction(double fraction) {
  if (!(fraction >= 0 && fraction <= 1)) {
    throw UsageError(fmt::format("The memory fraction cannot be {}. Give a number from 0 to 1.", fraction));
  }
  const DeviceMemory& memory = state_->memory;
  const std::int64_t whole = memory.total_bytes > 0 ? memory.total_bytes : memory.available_bytes.value_or(0);
  state_->fraction_bytes.reset();
  if (fraction < 1 && whole > 0)
    state_->fraction_bytes = static_cast<std::int64_t>(fraction * static_cast<double>(whole));
}

std::int64_t CachingAllocator::segment_bytes_for(std::int64_t bytes) const {
  check_request(bytes);
  return allocator::segment_bytes(allocator::round_request(bytes, state_->settings), state_->settings);
}

std::optional<std::int64_t> CachingAllocator::limit_bytes() const {
  const auto& available = state_->memory.available_bytes;
  const auto& fraction = state_->fraction_bytes;
  if (available && fraction) return std::min(*available, *fraction);
  return available ? available : fraction;
}

const AllocatorStats& CachingAllocator::stats() const { return state_->stats; }

void CachingAllocator::reset_peak_stats() {
  allocator::for_each_counter(state_->stats, [](Counter& counter) { counter.peak = counter.current; });
}

void CachingAllocator::reset_accumulated_stats() {
  AllocatorStats& stats = state_->stats;
  allocator::for_each_counter(stats, [](Counter& counter) { counter.allocated = counter.freed = 0; });
  stats.num_alloc_retries = stats.num_ooms = stats.num_oom_rejections = stats.num_device_alloc = stats.num_device_free =
      0;
}

void CachingAllocator::observe_segments(std::function<void(const SegmentEvent&)> observer) {
  state_->reserve.observe(std::move(observer));
}

}  // namespace dryfit
