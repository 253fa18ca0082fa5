#include "operators/checks.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <limits>

#include "dryfit/error.h"
#include "dryfit/units.h"
#include "dryfit/virtual_gpu.h"

namespace dryfit::operators {

bool has_values(const at::Tensor& tensor) { return !tensor.is_meta() && !is_virtual(tensor); }

std::optional<double> read(const at::Tensor& tensor) {
  return has_values(tensor) ? std::optional(tensor.item<double>()) : std::nullopt;
}

at::Tensor largest(const at::Tensor& tensor) { return tensor.abs().amax(); }

void assume_if_virtual(const at::Tensor& tensor, std::string_view text) {
  if (is_virtual(tensor)) VirtualGpu::current()->assume(text);
}

bool is_double(const at::Tensor& tensor) { return c10::toRealValueType(tensor.scalar_type()) == at::kDouble; }

double epsilon_of(const at::Tensor& tensor) {
  return is_double(tensor) ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
}

std::string dtype_name(c10::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

std::string describe(const at::Tensor& tensor) {
  if (!tensor.defined()) return "no tensor";
  return fmt::format("{} {} on {}", format_shape(tensor.sizes().vec()), dtype_name(tensor.scalar_type()),
                     tensor.device().str());
}

std::string describe(const LinearOperator& matrix) {
  return fmt::format("{}x{} {} on {}", matrix.rows(), matrix.columns(),
                     dtype_name(matrix.options().dtype().toScalarType()), matrix.options().device().str());
}

void check_dimensions(const at::Tensor& tensor, std::int64_t dimensions, std::string_view what) {
  if (tensor.defined() && tensor.dim() == dimensions && is_inexact(tensor) && tensor.layout() == at::kStrided) {
    return;
  }
  throw UsageError(fmt::format("{} must be a dense floating-point or complex tensor with {} dimension{}, but is {}.",
                               what, dimensions, dimensions == 1 ? "" : "s", describe(tensor)));
}

void check_vector(const LinearOperator& matrix, const at::Tensor& vector, std::int64_t length, std::string_view what) {
  if (vector.defined() && vector.dim() == 1 && vector.size(0) == length && vector.dtype() == matrix.options().dtype() &&
      vector.device().type() == matrix.options().device().type()) {
    return;
  }
  throw UsageError(fmt::format("The operator is {}, so {} must be a vector of {} of that dtype and device, but is {}.",
                               describe(matrix), what, length, describe(vector)));
}

void fail_singular(std::string_view evidence) {
  throw Error(fmt::format(
      "The operator is singular to working precision: {}. Add a multiple of the identity, or use a wider dtype.",
      evidence));
}

}  // namespace dryfit::operators
