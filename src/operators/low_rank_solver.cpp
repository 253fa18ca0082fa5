// Woodbury's identity divides by the diagonal, so a small one costs it digits however well conditioned the operator is.
// Its answers are therefore refined, and GMRES takes over where that stalls.

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "dryfit/error.h"
#include "operators/checks.h"
#include "operators/solvers.h"

namespace dryfit::operators {
namespace {

/// A residual this many roundings of its terms, or fewer, cannot be improved.
constexpr double kResidualRoundings = 16;

/// The operator or its transpose, whose factors change places.
struct Woodbury {
  at::Tensor left;
  at::Tensor right;
  at::Tensor diagonal;
  Solver capacitance;
  bool transposed;

  [[nodiscard]] at::Tensor multiply(const at::Tensor& x) const {
    return left.mv(right.t().mv(x)).addcmul_(diagonal, x);
  }

  [[nodiscard]] at::Tensor guess(const at::Tensor& b) const {
    const at::Tensor weights = capacitance(right.t().mv(b / diagonal), transposed);
    return b.addmv(left, weights, 1, -1).div_(diagonal);
  }

  [[nodiscard]] bool is_rounding(const at::Tensor& residual, const at::Tensor& x, double size) const {
    const at::Tensor inner = right.abs().t().mv(x.abs());
    const at::Tensor terms = left.abs().mv(inner).add_((diagonal * x).abs()).add_(size);
    return read(residual.abs().le(terms.mul_(kResidualRoundings * epsilon_of(x))).all()) == 1;
  }

  [[nodiscard]] at::Tensor solve(const at::Tensor& b) const {
    at::Tensor x = guess(b);
    const double size = read(largest(b)).value_or(0);
    for (double last = std::numeric_limits<double>::infinity();;) {
      const at::Tensor residual = multiply(x).sub_(b);
      // Without values one refinement runs, which takes all the memory that any number would.
      const double miss = read(largest(residual)).value_or(std::isinf(last) ? 1 : 0);
      if (miss <= kResidualRoundings * epsilon_of(b) * size) return x;
      if (!(miss < last / 2)) {
        if (std::isfinite(miss) && is_rounding(residual, x, size)) return x;
        return gmres([this](const at::Tensor& vector) { return multiply(vector); }, b, {});
      }
      last = miss;
      x.sub_(guess(residual));
    }
  }
};

}  // namespace

Solver low_rank_solver(const at::Tensor& left, const at::Tensor& right, const at::Tensor& diagonal) {
  if (read(diagonal.all()) == 0) return {};
  assume_if_virtual(diagonal,
                    fmt::format("A low-rank solve is sized for Woodbury's identity. Where the diagonal is too "
                                "small for that, GMRES takes over and keeps {} more vectors.",
                                SolveOptions().restart + 1));
  const at::Tensor capacitance = right.t().mm(left / diagonal.unsqueeze(1));
  capacitance.diagonal().add_(1);
  Solver inner;
  try {
    inner = lu_solver(capacitance);
  } catch (const Error&) {
    // Beside entries this large the identity is rounded away, so a lost pivot says nothing about the operator.
    if (read(largest(capacitance)) < 1 / std::sqrt(epsilon_of(capacitance))) throw;
    return {};
  }
  return [=](const at::Tensor& b, bool transposed) {
    return Woodbury{transposed ? right : left, transposed ? left : right, diagonal, inner, transposed}.solve(b);
  };
}

}  // namespace dryfit::operators
