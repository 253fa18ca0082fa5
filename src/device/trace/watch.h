#pragma once

#include <ATen/core/Tensor.h>

namespace dryfit::device {

inline thread_local bool backward_builds_graph = false;

/// Remembers a copy of one whole storage to another. Call it before the copy changes what is known of `to`.
void note_copy(const at::Tensor& to, const at::Tensor& from);

}  // namespace dryfit::device
