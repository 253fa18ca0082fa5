#include <ATen/ATen.h>

#include "dryfit/error.h"
#include "operators/checks.h"
#include "operators/solvers.h"

namespace dryfit::operators {
namespace {

void check_pivots(const at::Tensor& pivots, const at::Tensor& terms) {
  if (read(pivots.le(terms * (kPivotRoundings * epsilon_of(pivots))).any()) == 1)
    fail_singular("a pivot cancels to zero");
}

// Pivot k is a_kk less the sum over j < k of l_kj u_jk. Looking at the smallest alone keeps the check's memory linear.
void check_smallest_pivot(const at::Tensor& factors) {
  const at::Tensor pivots = factors.diagonal(0, -2, -1).abs();
  const at::Tensor position = pivots.argmin(-1, /*keepdim=*/true);
  const at::Tensor across = position.expand_as(pivots).unsqueeze(-2);
  const at::Tensor products = (factors.gather(-2, across) * factors.mT().gather(-2, across)).squeeze(-2).abs();
  const at::Tensor earlier = at::arange(pivots.size(-1), position.options()).lt(position);
  check_pivots(pivots.gather(-1, position), (products * earlier).sum(-1, /*keepdim=*/true));
}

at::Tensor as_columns(const at::Tensor& b, const at::Tensor& matrix) {
  return matrix.dim() == 2 ? b.unsqueeze(1) : b.reshape({matrix.size(0), matrix.size(1), 1});
}

}  // namespace

Solver lu_solver(const at::Tensor& matrix) {
  const auto [factors, pivots, status] = at::linalg_lu_factor_ex(matrix);
  if (read(status.any()) == 1) fail_singular("a pivot is zero");
  check_smallest_pivot(factors);
  return [factors = factors, pivots = pivots](const at::Tensor& b, bool transposed) {
    // LAPACK's transposed solve also conjugates, which this undoes.
    const at::Tensor x =
        at::linalg_lu_solve(factors, pivots, as_columns(transposed ? b.conj() : b, factors), /*left=*/true, transposed);
    return (transposed ? x.conj() : x).reshape(-1);
  };
}

Solver cholesky_solver(const at::Tensor& matrix) {
  const auto [lower, status] = at::linalg_cholesky_ex(matrix);
  if (read(status.any()) == 1) {
    throw Error("The operator is singular or not positive definite: its Cholesky factorisation fails. Solve it by LU.");
  }
  check_pivots(at::real(lower.diagonal(0, -2, -1)).square(), at::real(matrix.diagonal(0, -2, -1)));
  // cholesky_solve would copy the factor.
  return [lower = lower](const at::Tensor& b, bool transposed) {
    const at::Tensor factor = transposed ? lower.conj() : lower;
    const at::Tensor half = at::linalg_solve_triangular(factor, as_columns(b, lower), /*upper=*/false);
    return at::linalg_solve_triangular(factor.mH(), half, /*upper=*/true).reshape(-1);
  };
}

Solver triangular_solver(const at::Tensor& matrix, bool upper) {
  if (read(matrix.diagonal(0, -2, -1).all()) == 0) fail_singular("its diagonal has a zero");
  return [matrix, upper](const at::Tensor& b, bool transposed) {
    return at::linalg_solve_triangular(transposed ? matrix.mT() : matrix, as_columns(b, matrix), upper != transposed)
        .reshape(-1);
  };
}

Solver diagonal_solver(const at::Tensor& diagonal) {
  return [diagonal](const at::Tensor& b, bool /*transposed*/) { return b / diagonal; };
}

}  // namespace dryfit::operators
