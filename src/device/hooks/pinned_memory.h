#pragma once

#include <c10/core/Allocator.h>

namespace dryfit::device {

/// Ordinary host memory that counts as pinned.
c10::Allocator& pinned_allocator();
bool is_pinned(const void* data);

}  // namespace dryfit::device
