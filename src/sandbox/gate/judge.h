#pragma once

#include <functional>

#include "sandbox/gate/contract.h"
#include "sandbox/gate/settings.h"

namespace dryfit::gate {

struct Decision {
  Answer answer;
  Descriptor socket{-1};             ///< To take the place of the caller's.
  std::function<void()> afterwards;  ///< Runs once the caller has its answer.
};

inline Decision passed() { return {.answer = {.passes = true}}; }
inline Decision refused(int error) { return {.answer = {.error = error}}; }

/// The rules for a call of one of the command's processes or threads.
Decision judge(pid_t caller, const Call& call);

}  // namespace dryfit::gate
