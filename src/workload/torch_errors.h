#pragma once

#include <c10/util/Exception.h>

#include <string>

#include "base/text.h"
#include "dryfit/error.h"

namespace dryfit {

/// Runs `work`, and turns LibTorch's errors, which carry a C++ backtrace, into one line about `subject`.
template <typename Work>
auto with_plain_errors(const std::string& subject, const Work& work) {
  try {
    return work();
  } catch (const c10::Error& error) {
    throw Error(subject + " failed: " + std::string(first_line(error.what_without_backtrace())));
  }
}

}  // namespace dryfit
