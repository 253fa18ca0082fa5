#include "device/outside/visits.h"

#include "device/session.h"

namespace dryfit {
namespace device {

void Visits::make_context() {
  if (!is_visiting() || cards_.contains(current_card())) return;
  const Index source = recorder().site().source;
  cards_[current_card()].first_source = source;
}

std::shared_ptr<void> Visits::take(std::int64_t bytes) {
  make_context();
  const Index source = recorder().site().source;
  Card& card = cards_.at(current_card());
  const auto block = card.allocator->allocate(bytes, 0);
  card.bytes_by_source[source] += bytes;
  TORCH_INTERNAL_ASSERT(block.has_value());
  return {card.allocator.get(),
          [allocator = card.allocator, address = block->address](void* /*unowned*/) { allocator->free(address); }};
}

void Visits::empty_cache() {
  for (auto& [place, card] : cards_) card.allocator->empty_cache();
}

std::vector<Visit> Visits::all() const {
  const Recording& recording = recorder().recording();
  const std::int64_t context_bytes = recording.gpu.context_bytes - recording.outside_memory.total_bytes();
  std::vector<Visit> visits;
  for (const auto& [place, card] : cards_) {
    const Counter& reserved = card.allocator->stats().reserved_bytes.all;
    const auto most = std::ranges::max_element(card.bytes_by_source, {}, [](const auto& each) { return each.second; });
    const Index source = most == card.bytes_by_source.end() ? card.first_source : most->first;
    visits.push_back({cuda_device(place).index(), context_bytes + reserved.current, context_bytes + reserved.peak,
                      source == kNone ? SourceLine() : recording.sources[source]});
  }
  return visits;
}

}  // namespace device

std::vector<Visit> visits() {
  const device::DeviceLock lock;
  return device::session().visits().all();
}

void make_cuda_context() {
  const device::DeviceLock lock;
  if (device::Session::current() != nullptr) device::session().visits().make_context();
}

void begin_on_first_card() { device::set_first_card(device::card_at(0)); }

void see_only_own_card() {
  device::session().sees_only_its_card = true;
  device::set_first_card(0);
}

}  // namespace dryfit
