// A sparse matrix is kept as two dense tensors, which the virtual GPU can size and autograd can differentiate.

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "dryfit/error.h"
#include "operators/checks.h"

namespace dryfit::operators {
namespace {

/// Its parameters are the values and their indices.
class Sparse final : public LinearOperator {
 public:
  using LinearOperator::LinearOperator;

  [[nodiscard]] at::Tensor apply(const Tensors& parts, const at::Tensor& vector) const override {
    return multiply(parts[0], parts[1][0], parts[1][1], rows(), vector);
  }
  [[nodiscard]] at::Tensor apply_transposed(const Tensors& parts, const at::Tensor& vector) const override {
    return multiply(parts[0], parts[1][1], parts[1][0], columns(), vector);
  }

 private:
  static at::Tensor multiply(const at::Tensor& values, const at::Tensor& to, const at::Tensor& from,
                             std::int64_t length, const at::Tensor& vector) {
    assume_if_virtual(values,
                      "A sparse matrix is kept as values with two 64-bit indices each, and multiplies by gathering, "
                      "scaling and adding up. That takes two temporaries as long as the values, which torch's own CSR "
                      "product does without.");
    const at::Tensor terms = values * vector.index_select(0, from);
    return at::zeros({length}, terms.options()).index_add_(0, to, terms);
  }
};

}  // namespace

Operator sparse(const at::Tensor& indices, const at::Tensor& values, std::int64_t rows, std::int64_t columns,
                Structure structure) {
  check_dimensions(values, 1, "A sparse operator's values");
  if (!indices.defined() || indices.scalar_type() != at::kLong || indices.device() != values.device() ||
      indices.sizes() != c10::IntArrayRef{2, values.size(0)}) {
    throw UsageError(fmt::format("The indices of {} values must be 2x{} int64 on {}, but are {}.", values.size(0),
                                 values.size(0), values.device().str(), describe(indices)));
  }
  if (has_values(indices) &&
      read((indices.lt(0).any() | indices[0].ge(rows).any() | indices[1].ge(columns).any())) == 1) {
    throw UsageError(fmt::format("An index lies outside the {}x{} matrix. Indices start at 0.", rows, columns));
  }
  return std::make_shared<Sparse>(rows, columns, Tensors{values, indices}, structure);
}

Operator sparse(const at::Tensor& matrix, Structure structure) {
  if (!matrix.defined() || matrix.dim() != 2 || (matrix.layout() != at::kStrided && matrix.dense_dim() > 0)) {
    throw UsageError(
        fmt::format("A sparse operator needs a matrix with two sparse dimensions, but got {}.", describe(matrix)));
  }
  const at::Tensor entries = matrix.to_sparse().coalesce();
  return sparse(entries.indices(), entries.values(), matrix.size(0), matrix.size(1), structure);
}

}  // namespace dryfit::operators
