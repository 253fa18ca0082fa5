#pragma once

#include <ATen/core/dispatch/RegistrationHandleRAII.h>

#include <optional>

#include "device/memory/storage.h"

// Host tensors without real contents: copies of virtual ones, and large weights that were never filled in. Untouched
// pages cost nothing, so such a tensor is free as long as no kernel runs on it.
namespace dryfit::device {

/// Below this, really computing a host tensor is cheaper than avoiding it.
inline constexpr std::int64_t kLargeHostBytes = std::int64_t{256} << 10;

/// No value for a tensor with real contents. The record outlives the virtual GPU.
std::optional<Contents> host_contents_of(const c10::Storage& storage);
/// Only a whole copy of a virtual tensor has bounds.
Bounds host_bounds_of(const c10::Storage& storage);
void set_host_contents(const at::Tensor& tensor, Contents contents, Bounds bounds = {});

/// Gives a dense host tensor zeros in place of whatever its memory last held, and leaves its pages untouched.
void zero_lightly(const at::Tensor& tensor);

/// While the result lives, what is computed from a tensor without contents has none either, and is skipped if large.
std::vector<c10::RegistrationHandleRAII> register_host_kernels();

}  // namespace dryfit::device
