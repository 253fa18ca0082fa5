#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "dryfit/linear_operator.h"

namespace dryfit::operators {

/// False on the virtual GPU and the meta device, where nothing can be checked and no solve can fail.
bool has_values(const at::Tensor& tensor);
/// Whether it is floating-point or complex, and so can have a gradient.
inline bool is_inexact(const at::Tensor& tensor) { return tensor.is_floating_point() || tensor.is_complex(); }
/// The one element of a real `tensor`, where it has a value.
std::optional<double> read(const at::Tensor& tensor);
/// The largest magnitude, or NaN if there is one.
at::Tensor largest(const at::Tensor& tensor);

/// Adds a note to the open virtual GPU's report, if `tensor` is on it.
void assume_if_virtual(const at::Tensor& tensor, std::string_view text);

/// Whether it is float64 or complex128.
bool is_double(const at::Tensor& tensor);
/// The relative size of one rounding, in single or double precision.
double epsilon_of(const at::Tensor& tensor);

std::string dtype_name(c10::ScalarType dtype);
/// "3x4 float32 on cpu"
std::string describe(const at::Tensor& tensor);
std::string describe(const LinearOperator& matrix);

void check_dimensions(const at::Tensor& tensor, std::int64_t dimensions, std::string_view what);
void check_vector(const LinearOperator& matrix, const at::Tensor& vector, std::int64_t length, std::string_view what);

[[noreturn]] void fail_singular(std::string_view evidence);

}  // namespace dryfit::operators
