#pragma once

#include <ATen/core/Tensor.h>

#include <complex>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace dryfit {

/// What is known of a square operator beyond its kind. It chooses the solver. Positive definite implies Hermitian.
enum class Structure : std::uint8_t { general, positive_definite, lower_triangular, upper_triangular };

struct SolveOptions {
  std::string solver = "auto";  ///< auto, cg, gmres, or lu or cholesky on the operator's dense matrix.
  std::optional<double> rtol;   ///< Of the residual's norm, for cg and gmres. By default 1e-10, or 1e-5 in float32.
  std::int64_t max_iterations = 10'000;
  std::int64_t restart = 30;  ///< How many vectors gmres keeps.
};

/// Throws UsageError for an unknown solver or a value out of range.
void validate(const SolveOptions& options);

using Tensors = std::vector<at::Tensor>;

/// Solves A x = b, or the transposed system (not conjugated), for an operator that has been factorised.
using Solver = std::function<at::Tensor(const at::Tensor& b, bool transposed)>;

/// A real or complex matrix, known by what it does to a vector. A subclass hands its tensors to this constructor and
/// reads them from the `parameters` of each call, so that an analysis can put others in their place.
class LinearOperator : public std::enable_shared_from_this<LinearOperator> {
 public:
  /// `like` gives the dtype and device of an operator that has no floating-point parameter.
  LinearOperator(std::int64_t rows, std::int64_t columns, Tensors parameters, Structure structure = Structure::general,
                 at::TensorOptions like = {});
  virtual ~LinearOperator() = default;

  [[nodiscard]] virtual at::Tensor apply(const Tensors& parameters, const at::Tensor& vector) const = 0;
  /// It does not conjugate. By default, autograd derives it from `apply`.
  [[nodiscard]] virtual at::Tensor apply_transposed(const Tensors& parameters, const at::Tensor& vector) const;
  /// A direct solver, which need not be differentiable. By default there is none, and `inv` iterates.
  [[nodiscard]] virtual Solver factorize(const Tensors& parameters) const;

  [[nodiscard]] at::Tensor mv(const at::Tensor& vector) const;
  /// The x with A x = b. Its gradient is a second solve. The operator must be held by a shared_ptr.
  [[nodiscard]] at::Tensor inv(const at::Tensor& b, const SolveOptions& options = {}) const;
  [[nodiscard]] at::Tensor as_matrix() const;

  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] std::int64_t columns() const { return columns_; }
  [[nodiscard]] const Tensors& parameters() const { return parameters_; }
  [[nodiscard]] Structure structure() const { return structure_; }
  [[nodiscard]] at::TensorOptions options() const { return options_; }

 private:
  std::int64_t rows_;
  std::int64_t columns_;
  Tensors parameters_;
  Structure structure_;
  at::TensorOptions options_;
};

using Operator = std::shared_ptr<const LinearOperator>;

namespace operators {

/// A structure that the values do not have is refused.
Operator dense(const at::Tensor& matrix, Structure structure = Structure::general);
/// From a matrix in any of torch's sparse layouts. Its parameters are the values and the indices of its COO form.
Operator sparse(const at::Tensor& matrix, Structure structure = Structure::general);
/// `indices` has the row and the column of each value, as in torch's COO layout. Repeated entries add up.
Operator sparse(const at::Tensor& indices, const at::Tensor& values, std::int64_t rows, std::int64_t columns,
                Structure structure = Structure::general);
Operator diagonal(const at::Tensor& diagonal);
/// `lower` and `upper` are one shorter than `diagonal`.
Operator tridiagonal(const at::Tensor& diagonal, const at::Tensor& lower, const at::Tensor& upper);
/// From a tensor of blocks x rows x columns.
Operator block_diagonal(const at::Tensor& blocks);
/// `left` times the transpose of `right`, plus `diagonal` if that is given.
Operator low_rank(const at::Tensor& left, const at::Tensor& right, const std::optional<at::Tensor>& diagonal = {});
/// `apply` must be linear in the vector.
Operator function(std::function<at::Tensor(const Tensors& parameters, const at::Tensor& vector)> apply,
                  std::int64_t rows, std::int64_t columns, Tensors parameters = {},
                  Structure structure = Structure::general, at::TensorOptions like = {});

Operator sum(const Operator& left, const Operator& right);
Operator product(const Operator& left, const Operator& right);
Operator scale(const Operator& inner, double factor);
Operator scale(const Operator& inner, std::complex<double> factor);
/// `factor` has no dimensions, and becomes the first parameter.
Operator scale(const Operator& inner, const at::Tensor& factor);
Operator transpose(const Operator& inner);
/// The conjugate transpose.
Operator adjoint(const Operator& inner);

/// The same operator on other tensors of the same shapes.
Operator with_parameters(const Operator& inner, Tensors parameters);
/// Promises, unchecked, that the operator is symmetric and positive definite, so that `inv` may use CG.
Operator positive_definite(const Operator& inner);

at::Tensor solve(const Operator& matrix, const at::Tensor& b, const SolveOptions& options = {});

}  // namespace operators

inline Operator operator+(const Operator& left, const Operator& right) { return operators::sum(left, right); }
inline Operator operator*(const Operator& left, const Operator& right) { return operators::product(left, right); }
inline Operator operator*(double factor, const Operator& inner) { return operators::scale(inner, factor); }
inline Operator operator-(const Operator& left, const Operator& right) { return left + (-1.0 * right); }

}  // namespace dryfit
