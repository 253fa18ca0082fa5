#pragma once

#include <c10/util/Exception.h>

namespace dryfit::device {

/// Drops torch's warnings on this thread while it lives.
class Quiet final : c10::WarningHandler {
 private:
  void process(const c10::Warning& /*warning*/) override {}

  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace dryfit::device
