#include "device/following/tape.h"

#include <cmath>

#include "device/session.h"

namespace dryfit::device {

void mark_passing_blocks(Tape& tape, std::size_t slots) {
  std::vector<Move*> taken(slots);
  for (Move& move : tape.moves) {
    if (move.kind == Move::Kind::allocate) taken[move.slot] = &move;
    if (move.kind == Move::Kind::free && taken[move.slot] != nullptr)
      taken[move.slot]->is_passing = move.is_passing = true;
  }
}

Blocks::Blocks(const std::vector<Allocation>& models) : models_(models), session_(session().lifetime()) {}

// A request that the cache cannot meet is recorded, since it changes what is reserved.
bool Blocks::pass_quietly(Device& device, const Move& move) {
  std::uint64_t& address = unrecorded_[move.slot];
  if (move.kind == Move::Kind::allocate) {
    address = device.allocator().allocate_cached(move.bytes, move.event.stream).value_or(0);
    return address != 0;
  }
  if (address != 0) device.allocator().free(address);
  return std::exchange(address, 0) != 0;
}

void Blocks::take(Device& device, const Move& move) {
  const auto resized = sizes_.empty() ? sizes_.end() : sizes_.find(move.slot);
  const std::int64_t bytes = resized == sizes_.end() ? move.bytes : resized->second;
  allocations_[move.slot] = device.allocate_again(move.event, models_[move.slot], bytes);
}

c10::Storage Blocks::take_early(const Move& move, const VirtualStorage& like) {
  if (early_.insert(move.slot).second)
    shared_[move.slot] = adopt_block(
        session().device(move.event.device).allocate_again(move.event, models_[move.slot], move.bytes), like);
  return shared_[move.slot];
}

void Blocks::play(const Tape& tape, const std::function<void(const Move&)>& other) {
  allocations_.resize(models_.size(), kNone);
  unrecorded_.resize(models_.size());
  Session& open = session();
  open.recorder().note_node();
  for (Device& each : open.devices()) each.streams().release_finished_blocks();
  Device* device = &open.device();
  const std::int64_t start_bytes = device->allocator().stats().allocated_bytes.all.current;
  const bool may_set_a_peak = start_bytes > tape.highest_start_bytes || open.devices().size() > 1;
  tape.highest_start_bytes = std::max(tape.highest_start_bytes, start_bytes);
  for (const Move& move : tape.moves) {
    if (device->card() != move.event.device) device = &open.device(move.event.device);
    if (move.is_passing && !may_set_a_peak && pass_quietly(*device, move)) continue;
    if (move.kind == Move::Kind::allocate) {
      if (early_.empty() || early_.count(move.slot) == 0) take(*device, move);
      if (!brief_.empty() && brief_.count(move.slot) > 0) release(move.slot);
    } else if (move.kind == Move::Kind::free && allocations_[move.slot] != kNone) {
      device->free_again(move.event, std::exchange(allocations_[move.slot], kNone));
    } else if (move.kind == Move::Kind::free) {
      shared_.erase(move.slot);
    } else if (move.kind == Move::Kind::empty_cache) {
      device->empty_cache();
    } else {
      other(move);
    }
  }
}

void pass_time_of(const Tape& tape, double factor) {
  for (const Index channel : tape.channels) session().peers().next_turn(recorder().recording().channels[channel]);
  if (tape.operations > 0) streams().pass(tape.device_seconds * factor, tape.host_seconds);
  if (tape.waits) streams().synchronize();
}

c10::Storage Blocks::share(Slot slot, const VirtualStorage& like) {
  if (!allocations_.empty() && allocations_[slot] != kNone)
    shared_[slot] = adopt_block(std::exchange(allocations_[slot], kNone), like);
  const auto found = shared_.find(slot);
  return found == shared_.end() ? c10::Storage() : found->second;
}

Slot Blocks::find(std::int64_t bytes) const {
  for (Slot slot = static_cast<Slot>(allocations_.size()) - 1; slot >= 0; --slot) {
    if (allocations_[slot] != kNone && models_[slot].requested_bytes == bytes) return slot;
  }
  return kNone;
}

void Blocks::release(Slot slot) {
  shared_.erase(slot);
  if (allocations_.empty() || allocations_[slot] == kNone) return;
  const Index card = models_[slot].device;
  const Event event{
      .kind = EventKind::free, .phase = recorder().phase(), .stream = Streams::current(card), .device = card};
  session().device(card).free_again(event, std::exchange(allocations_[slot], kNone));
}

void Blocks::clear() {
  const DeviceLock lock;
  shared_.clear();
  if (session_.expired()) return;
  for (Slot slot = 0; slot < std::ssize(allocations_); ++slot) {
    if (allocations_[slot] != kNone) release(slot);
    if (unrecorded_[slot] != 0)
      session().device(models_[slot].device).allocator().free(std::exchange(unrecorded_[slot], 0));
  }
}

}  // namespace dryfit::device
