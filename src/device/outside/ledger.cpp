#include "device/outside/ledger.h"

#include "device/session.h"

namespace dryfit {
namespace device {

void OutsideLedger::change(Part part, std::int64_t bytes) {
  Recording& recording = recorder().recording();
  const std::int64_t context_bytes = recording.gpu.context_bytes - recording.outside_memory.total_bytes();
  OutsideMemory after = now_;
  after.*part += bytes;
  if (after.total_bytes() > recording.outside_memory.total_bytes()) {
    recording.outside_memory = after;
    recording.gpu.context_bytes = context_bytes + after.total_bytes();
  }
  if (bytes > 0 && part != &OutsideMemory::other_process_bytes) current_device().check_room_outside(bytes);
  now_ = after;
  for (Device& each : session().devices()) each.take_outside(bytes);
}

std::shared_ptr<void> OutsideLedger::take(Part part, std::int64_t bytes) {
  follow_neighbours();
  change(part, bytes);
  follow_neighbours();
  return {nullptr, [this, part, bytes, lifetime = session().lifetime()](void* /*nothing*/) {
            const DeviceLock lock;
            if (!lifetime.expired()) change(part, -bytes);
          }};
}

void OutsideLedger::connect(const Communicators::Group& group, Communicators::Use use) {
  const std::int64_t bytes = communicators_.connect(current_device().gpu(), group, use);
  if (bytes == 0) return;
  recorder().assume_throughout("NCCL's memory follows its source, with default settings. It can be half as much again.",
                               "NCCL's default settings");
  change(&OutsideMemory::communication_bytes, bytes);
}

void OutsideLedger::follow_neighbours() {
  if (!neighbours_) return;
  Device& own = session().device(0);
  const std::int64_t bytes = neighbours_->exchange(own.used_bytes() - now_.other_process_bytes);
  if (bytes != now_.other_process_bytes) change(&OutsideMemory::other_process_bytes, bytes - now_.other_process_bytes);
}

void OutsideLedger::join_neighbours(const std::string& file, const std::string& card) {
  neighbours_.emplace(file, card);
  follow_neighbours();
  Device& own = session().device(0);
  if (now_.other_process_bytes > 0 && own.used_bytes() > own.total_bytes())
    own.check_room_outside(own.used_bytes() - now_.other_process_bytes);
}

void OutsideLedger::leave_neighbours() {
  if (!neighbours_) return;
  Device& own = session().device(0);
  const std::int64_t unseen =
      neighbours_->most_bytes() - own.allocator().stats().reserved_bytes.all.peak - own.gpu().context_bytes;
  neighbours_.reset();
  if (unseen <= 0) return;
  Recording& recording = recorder().recording();
  recording.outside_memory.other_process_bytes += unseen;
  recording.gpu.context_bytes += unseen;
}

}  // namespace device

void share_card(const std::string& file, const std::string& name) {
  const device::DeviceLock lock;
  device::session().outside().join_neighbours(file, name);
}

void leave_card() {
  const device::DeviceLock lock;
  device::session().outside().leave_neighbours();
}

}  // namespace dryfit
