#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace dryfit::device {

/// A generator that says it is on the GPU. The few random values that are really drawn come from it.
at::Generator make_virtual_generator();
const at::Generator& default_virtual_generator();

/// A host generator for the next draw of a virtual one, or of the default one where none is given.
at::Generator host_generator(const std::optional<at::Generator>& generator);

}  // namespace dryfit::device
