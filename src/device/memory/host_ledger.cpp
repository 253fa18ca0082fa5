#include "device/memory/host_ledger.h"

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace dryfit::device {

HostMemoryLedger& HostMemoryLedger::instance() {
  static auto* const ledger = [] {
    // A data loader's worker must not inherit a lock that another thread holds.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
    return new HostMemoryLedger();  // Tensors are freed after statics are destroyed.
  }();
  return *ledger;
}

void HostMemoryLedger::start() {
  const std::scoped_lock lock(mutex_);
  figures_.emplace();
}

std::optional<HostMemory> HostMemoryLedger::stop() {
  const std::scoped_lock lock(mutex_);
  blocks_.clear();
  cached_.clear();
  pageable_bytes_ = pinned_bytes_ = 0;
  return std::exchange(figures_, std::nullopt);
}

std::optional<HostMemory> HostMemoryLedger::figures() {
  const std::scoped_lock lock(mutex_);
  return figures_;
}

void HostMemoryLedger::begin_steps() {
  const std::scoped_lock lock(mutex_);
  if (figures_) figures_->steps_peak_bytes = pageable_bytes_ + pinned_bytes_;
}

void HostMemoryLedger::add(const void* data, std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (!figures_ || !blocks_.try_emplace(data, Block{.bytes = bytes}).second) return;
  pageable_bytes_ += bytes;
  note_peaks();
}

void HostMemoryLedger::add_pinned(const void* data, std::int64_t bytes, const AllocatorSettings& settings) {
  const std::scoped_lock lock(mutex_);
  if (!figures_ || bytes == 0) return;
  const auto rounded = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(bytes)));
  const auto is_within = [](std::int64_t size, std::optional<std::int64_t> most) { return !most || size <= *most; };
  if (is_within(bytes, settings.pinned_max_round_bytes) && is_within(bytes, settings.pinned_max_cached_bytes))
    bytes = rounded;
  // Only a block that rounds to the same power of two is used again.
  if (const auto free = cached_.lower_bound(bytes); free != cached_.end() && *free <= rounded) {
    bytes = cached_.extract(free).value();
  } else {
    pinned_bytes_ += bytes;
  }
  blocks_[data] = {.bytes = bytes, .is_pinned = true, .is_cached = is_within(bytes, settings.pinned_max_cached_bytes)};
  note_peaks();
}

void HostMemoryLedger::remove(const void* data) {
  const std::scoped_lock lock(mutex_);
  const auto entry = blocks_.extract(data);
  if (!entry) return;
  const Block& block = entry.mapped();
  if (block.is_cached) {
    cached_.insert(block.bytes);
  } else {
    (block.is_pinned ? pinned_bytes_ : pageable_bytes_) -= block.bytes;
  }
}

void HostMemoryLedger::note_peaks() {
  if (!figures_) return;
  figures_->peak_bytes = std::max(figures_->peak_bytes, pageable_bytes_ + pinned_bytes_);
  figures_->steps_peak_bytes = std::max(figures_->steps_peak_bytes, pageable_bytes_ + pinned_bytes_);
  figures_->pinned_bytes = std::max(figures_->pinned_bytes, pinned_bytes_);
}

}  // namespace dryfit::device
