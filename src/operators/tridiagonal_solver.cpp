// ATen has no tridiagonal solver. This is Gaussian elimination with row exchanges, which needs no diagonal dominance.

#include <ATen/ATen.h>
#include <ATen/Dispatch.h>
#include <fmt/format.h>

#include <cmath>

#include "operators/checks.h"
#include "operators/solvers.h"

namespace dryfit::operators {
namespace {

/// The three entries of a row from the column being eliminated on, and its right-hand side.
template <typename Number>
struct BandRow {
  Number first;
  Number second;
  Number third;
  Number b;
};

template <typename Number>
void eliminate(const Tensors& system, const at::Tensor& scratch, const at::Tensor& solution) {
  const Number* diagonal = system[0].const_data_ptr<Number>();
  const Number* lower = system[1].const_data_ptr<Number>();
  const Number* upper = system[2].const_data_ptr<Number>();
  const Number* b = system[3].const_data_ptr<Number>();
  const std::int64_t size = solution.size(0);
  Number* x = solution.mutable_data_ptr<Number>();
  Number* seconds = scratch.mutable_data_ptr<Number>();
  Number* thirds = seconds + size;
  const double rounding = kPivotRoundings * epsilon_of(solution);

  const auto upper_of = [&](std::int64_t row) { return row + 1 < size ? upper[row] : Number{0}; };
  BandRow<Number> pivot{diagonal[0], upper_of(0), 0, b[0]};
  Number subtracted = 0;
  for (std::int64_t row = 0; row < size; ++row) {
    BandRow<Number> below{};
    if (row + 1 < size) below = {lower[row], diagonal[row + 1], upper_of(row + 1), b[row + 1]};
    if (std::abs(below.first) > std::abs(pivot.first)) {
      std::swap(pivot, below);
    } else if (std::abs(pivot.first) <= rounding * std::abs(subtracted)) {
      fail_singular(fmt::format("the pivot of row {} cancels to zero", row));
    }
    const Number second = seconds[row] = pivot.second / pivot.first;
    const Number third = thirds[row] = pivot.third / pivot.first;
    const Number value = x[row] = pivot.b / pivot.first;
    subtracted = below.first * second;
    pivot = {below.second - subtracted, below.third - (below.first * third), 0, below.b - (below.first * value)};
  }
  Number next = 0;
  Number after_next = 0;
  for (std::int64_t row = size - 1; row >= 0; --row) {
    const Number value = x[row] - (thirds[row] * after_next) - (seconds[row] * next);
    after_next = next;
    x[row] = next = value;
  }
}

at::Tensor solve_bands(Tensors system) {
  const at::Tensor b = system.back();
  const at::TensorOptions options = has_values(b) ? b.options().device(at::kCPU) : b.options();
  const at::Tensor scratch = at::empty({2, b.size(0)}, options);
  at::Tensor solution = at::empty(b.sizes(), options);
  assume_if_virtual(b,
                    "A tridiagonal solve runs on the host, even for a GPU's tensors. Its two work vectors are counted "
                    "all the same.");
  if (!has_values(b)) return solution;
  for (at::Tensor& part : system) part = part.cpu().resolve_conj().resolve_neg().contiguous();
  AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES(b.scalar_type(), "inv",
                                         [&] { eliminate<scalar_t>(system, scratch, solution); });
  return solution.to(b.device());
}

}  // namespace

Solver tridiagonal_solver(const at::Tensor& diagonal, const at::Tensor& lower, const at::Tensor& upper) {
  return [=](const at::Tensor& b, bool transposed) {
    return solve_bands({diagonal, transposed ? upper : lower, transposed ? lower : upper, b});
  };
}

}  // namespace dryfit::operators
