#pragma once

#include <ATen/core/ivalue.h>
#include <torch/nn/module.h>

#include <cstdint>
#include <optional>
#include <string>

// A pytree is an IValue of nested lists, tuples, dicts and TorchScript objects. Its leaves are tensors, numbers,
// strings, devices and None. Anything else is a UsageError, because it may hide tensors.
namespace dryfit {

/// A module's parameters and buffers, by name. A tied tensor is listed once.
c10::IValue pytree_of(const torch::nn::Module& module);

/// The bytes of all tensor leaves. Those of a sparse one are its values and indices.
std::int64_t pytree_nbytes(const c10::IValue& tree);

/// The first place where the trees differ in form, or where |a - b| > atol + rtol |b|, with the path to it.
std::optional<std::string> pytree_difference(const c10::IValue& a, const c10::IValue& b, double rtol = 1e-12,
                                             double atol = 1e-12);

/// Throws that difference as an Error.
void assert_pytree_allclose(const c10::IValue& a, const c10::IValue& b, double rtol = 1e-12, double atol = 1e-12);

}  // namespace dryfit
