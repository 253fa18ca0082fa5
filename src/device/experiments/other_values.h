#pragma once

#include <ATen/core/Tensor.h>

#include "device/experiments/judge.h"
#include "device/experiments/link.h"
#include "device/memory/storage.h"

// What else a made-up read could have given.
namespace dryfit::experiments {

struct Read {
  at::Tensor values;  ///< The usual ones, on the host.
  device::Contents contents;
  device::Bounds bounds;

  [[nodiscard]] bool is_flag() const { return values.scalar_type() == at::kBool; }
  [[nodiscard]] bool is_whole() const { return !values.is_floating_point(); }
};

Question question_about(const Read& read);

at::Tensor values_for(const Read& read, const Variant& variant);

/// Ordinary values that differ from one element to the next, and drift with the number of `reads` so far.
at::Tensor varied_values(const Read& read, Numbers numbers, std::int64_t reads);

}  // namespace dryfit::experiments
