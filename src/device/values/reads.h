#pragma once

#include <optional>

#include "device/memory/storage.h"

// Values that leave the GPU for the program, which may then do anything with them.
namespace dryfit::device {

/// Reports that the program reads `tensor`, whose `values` these are, unless they are real. Returns any others that it
/// must be given instead.
std::optional<at::Tensor> note_read(const at::Tensor& tensor, const at::Tensor& values, bool is_awaited = true);

/// The same for what a collective puts straight into the host's memory, in place of what absent ranks would have sent.
std::optional<at::Tensor> note_read_from_absent_ranks(const at::Tensor& values);

}  // namespace dryfit::device
