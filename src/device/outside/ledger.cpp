#include "device/outside/ledger.h"

#include "device/session.h"

namespace dryfit::device {

void OutsideLedger::change(Part part, std::int64_t bytes) {
  Recording& recording = recorder().recording();
  const std::int64_t context_bytes = recording.gpu.context_bytes - recording.outside_memory.total_bytes();
  OutsideMemory after = now_;
  after.*part += bytes;
  if (after.total_bytes() > recording.outside_memory.total_bytes()) {
    recording.outside_memory = after;
    recording.gpu.context_bytes = context_bytes + after.total_bytes();
  }
  if (bytes > 0) current_device().check_room_outside(bytes);
  now_ = after;
  for (Device& each : session().devices()) each.take_outside(bytes);
}

std::shared_ptr<void> OutsideLedger::take(Part part, std::int64_t bytes) {
  change(part, bytes);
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

}  // namespace dryfit::device
