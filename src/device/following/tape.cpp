#include "device/following/tape.h"

#include <cmath>

#include "device/session.h"

namespace dryfit::device {

Blocks::Blocks(const std::vector<Allocation>& models)
    : models_(models), session_(session().lifetime()), allocations_(models.size(), kNone) {}

void Blocks::play(const Tape& tape, double time_factor, const std::function<void(const Move&)>& other) {
  Session& open = session();
  open.recorder().note_node();
  for (Device& each : open.devices()) each.streams().release_finished_blocks();
  Device* device = &open.device();
  for (const Move& move : tape.moves) {
    if (device->card() != move.event.device) device = &open.device(move.event.device);
    if (move.kind == Move::Kind::allocate) {
      const auto resized = sizes_.empty() ? sizes_.end() : sizes_.find(move.slot);
      const std::int64_t bytes = resized == sizes_.end() ? move.bytes : resized->second;
      allocations_[move.slot] = device->allocate_again(move.event, models_[move.slot], bytes);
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
  for (const Index channel : tape.channels) open.peers().next_turn(open.recorder().recording().channels[channel]);
  if (tape.operations > 0) streams().pass(tape.device_seconds * time_factor, tape.host_seconds);
  if (tape.waits) streams().synchronize();
}

c10::Storage Blocks::share(Slot slot, const VirtualStorage& like) {
  if (allocations_[slot] != kNone) shared_[slot] = adopt_block(std::exchange(allocations_[slot], kNone), like);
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
  if (allocations_[slot] == kNone) return;
  const Index card = models_[slot].device;
  const Event event{.kind = EventKind::free, .phase = recorder().phase(), .stream = Streams::current(card), .device = card};
  session().device(card).free_again(event, std::exchange(allocations_[slot], kNone));
}

void Blocks::clear() {
  const DeviceLock lock;
  shared_.clear();
  if (session_.expired()) return;
  for (Slot slot = 0; slot < std::ssize(allocations_); ++slot) {
    if (allocations_[slot] != kNone) release(slot);
  }
}

}  // namespace dryfit::device
