#pragma once

#include <limits>

#include "device/dispatch/operation.h"
#include "device/memory/storage.h"

// A value that needs real data is still not just any number: an index lies in its range, and a count of flags between
// none and all. These bounds follow the values through copies, selections and simple arithmetic.
namespace dryfit::device {

/// Those of real values are their least and greatest, where that is cheap to find.
Bounds bounds_of(const at::Tensor& tensor);
/// The same without looking at any values.
Bounds stated_bounds_of(const at::Tensor& tensor);
/// Those of a tensor's whole storage, once values within `written` have been written to the tensor.
Bounds bounds_after_write(const at::Tensor& tensor, Bounds written);

Bounds either(const Bounds& one, const Bounds& other);
/// For values that are converted to `dtype`, or computed in it.
Bounds as_type(Bounds bounds, c10::ScalarType dtype);
/// `wanted` if that is possible, and else a value that is.
double possible_value(const Bounds& bounds, double wanted, bool is_whole);

/// Null for an operation whose results could be anything. `name` is as in "aten::add".
BoundsRule bounds_rule_for(std::string_view name);

}  // namespace dryfit::device
