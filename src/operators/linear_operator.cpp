#include "dryfit/linear_operator.h"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/autograd.h>

#include "dryfit/error.h"
#include "operators/checks.h"

namespace dryfit {

LinearOperator::LinearOperator(std::int64_t rows, std::int64_t columns, Tensors parameters, Structure structure,
                               at::TensorOptions like)
    : rows_(rows), columns_(columns), parameters_(std::move(parameters)), structure_(structure) {
  if (rows < 1 || columns < 1) {
    throw UsageError(fmt::format("An operator needs at least one row and one column, but is {}x{}.", rows, columns));
  }
  if (structure != Structure::general && rows != columns) {
    throw UsageError(fmt::format("Only a square operator has a structure, but this is {}x{}.", rows, columns));
  }
  const at::Tensor* first = nullptr;
  for (const at::Tensor& parameter : parameters_) {
    if (!parameter.defined()) throw UsageError("A parameter must be a tensor, but one is undefined.");
    if (!operators::is_inexact(parameter)) continue;  // Such as the indices of a sparse matrix.
    if (first == nullptr) first = &parameter;
    if (parameter.dtype() != first->dtype() || parameter.device() != first->device()) {
      throw UsageError(fmt::format("An operator's tensors must share a dtype and a device, but got {} and {}.",
                                   operators::describe(*first), operators::describe(parameter)));
    }
  }
  if (first != nullptr) like = first->options();
  options_ = at::TensorOptions(like.dtype()).device(like.device());
  if (const auto dtype = like.dtype().toScalarType(); !c10::isFloatingType(dtype) && !c10::isComplexType(dtype)) {
    throw UsageError(
        fmt::format("An operator is floating-point or complex, but this is {}.", operators::describe(*this)));
  }
}

at::Tensor LinearOperator::apply_transposed(const Tensors& parameters, const at::Tensor& vector) const {
  const bool differentiable = at::GradMode::is_enabled();
  const at::AutoGradMode with_gradients(true);
  const at::Tensor probe = at::zeros({columns_}, vector.options()).requires_grad_();
  const at::Tensor image = apply(parameters, probe);
  at::Tensor result;
  if (image.defined() && image.requires_grad()) {
    // Autograd multiplies by the conjugate transpose.
    result = torch::autograd::grad({image}, {probe}, {vector.conj()}, differentiable, differentiable, true)[0];
  }
  if (result.defined()) return result.conj();
  throw UsageError(
      "Autograd cannot transpose this operator, because its result is not made from the vector by torch operations. "
      "Override apply_transposed.");
}

Solver LinearOperator::factorize(const Tensors& /*parameters*/) const { return {}; }

at::Tensor LinearOperator::mv(const at::Tensor& vector) const {
  operators::check_vector(*this, vector, columns_, "what it multiplies");
  at::Tensor result = apply(parameters_, vector);
  operators::check_vector(*this, result, rows_, "its result");
  return result;
}

at::Tensor LinearOperator::inv(const at::Tensor& b, const SolveOptions& options) const {
  const Operator self = weak_from_this().lock();
  if (!self) throw UsageError("A solve keeps its operator for the gradient, so make it with std::make_shared.");
  return operators::solve(self, b, options);
}

at::Tensor LinearOperator::as_matrix() const {
  Tensors images;
  for (const at::Tensor& unit : at::eye(columns_, options_).unbind()) images.push_back(mv(unit));
  return at::stack(images, 1);
}

}  // namespace dryfit
