#pragma once

#include <memory>

#include "core/gpu/communicators.h"
#include "dryfit/recording.h"

namespace dryfit::device {

/// The memory that is taken from the driver and not from torch's allocator. Every card of a process is charged alike.
class OutsideLedger {
 public:
  using Part = std::int64_t OutsideMemory::*;

  /// It is given back when the result goes. Throws, as torch's allocator does, if the card has no room.
  [[nodiscard]] std::shared_ptr<void> take(Part part, std::int64_t bytes);
  /// For each collective or message.
  void connect(const Communicators::Group& group, Communicators::Use use);

 private:
  void change(Part part, std::int64_t bytes);

  OutsideMemory now_;
  Communicators communicators_;
};

}  // namespace dryfit::device
