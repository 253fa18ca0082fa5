#include <ATen/ATen.h>
#include <fmt/format.h>

#include <cmath>
#include <complex>
#include <limits>

#include "dryfit/error.h"
#include "dryfit/units.h"
#include "operators/checks.h"
#include "operators/solvers.h"

namespace dryfit::operators {
namespace {

using Complex = std::complex<double>;

/// The real number in `tensor`. Where it has no value, 1 keeps the recurrences going.
double number(const at::Tensor& tensor) { return read(tensor).value_or(1); }
/// The real part of the inner product.
double real_dot(const at::Tensor& left, const at::Tensor& right) { return number(at::real(left.conj().dot(right))); }
double length(const at::Tensor& vector) { return std::sqrt(real_dot(vector, vector)); }

/// Decides when to stop. Without values it allows `rehearsal` iterations, which take all the memory that any would.
class Convergence {
 public:
  Convergence(std::string_view solver, const at::Tensor& b, const SolveOptions& options, std::int64_t rehearsal)
      : solver_(solver),
        rtol_(options.rtol.value_or(is_double(b) ? 1e-10 : 1e-5)),
        initial_(length(b)),
        limit_(has_values(b) ? options.max_iterations : rehearsal),
        rehearsing_(!has_values(b)) {}

  [[nodiscard]] bool reached(double residual) const {
    return rehearsing_ ? iterations_ >= limit_ : residual <= rtol_ * initial_;
  }

  /// Whether to take another iteration, which is then counted.
  bool continues(double residual) {
    if (reached(residual) || iterations_ >= limit_ || !std::isfinite(residual)) return false;
    ++iterations_;
    return true;
  }

  /// Judges the true residual, from which a recurrence's own drifts.
  bool needs_restart(double residual) {
    if (reached(residual)) return false;
    if (rehearsing_) return true;
    if (iterations_ >= limit_) fail(residual, "Raise max_iterations or rtol");
    constexpr double kLeastProgress = 0.999;
    if (!(residual < kLeastProgress * last_)) {
      fail(residual, "It has stalled, so the operator may be singular. Raise rtol or restart, or use a wider dtype");
    }
    last_ = residual;
    return true;
  }

 private:
  [[noreturn]] void fail(double residual, std::string_view fix) const {
    throw Error(fmt::format("{} did not converge: at iteration {} the relative residual is {:.2g}, not {:g}. {}.",
                            solver_, format_count(iterations_), residual / initial_, rtol_, fix));
  }

  std::string_view solver_;
  double rtol_;
  double initial_;
  std::int64_t limit_;
  bool rehearsing_;
  std::int64_t iterations_ = 0;
  double last_ = std::numeric_limits<double>::infinity();
};

/// Adds to `x` what `improve` makes of the residual, until the true residual is small enough.
template <typename Improve>
at::Tensor refine(std::string_view solver, const Product& multiply, const at::Tensor& given,
                  const SolveOptions& options, std::int64_t rehearsal, const Improve& improve) {
  // At unit size, no square of a residual underflows.
  const double size = number(largest(given));
  at::Tensor x = at::zeros_like(given);
  if (size == 0) return x;
  if (!std::isfinite(size)) throw Error("The right-hand side of a solve has an infinite or NaN entry.");
  const at::Tensor b = given / size;
  Convergence convergence(solver, b, options, rehearsal);
  at::Tensor residual = b.clone();
  while (convergence.needs_restart(length(residual))) {
    improve(x, residual, convergence);
    at::sub_out(residual, b, multiply(x));
  }
  return x.mul_(size);
}

/// GMRES's small least-squares problem, kept triangular by Givens rotations.
class LeastSquares {
 public:
  explicit LeastSquares(double residual) : target_{residual} {}

  /// Adds a Hessenberg column with `below` under it. False if it adds nothing, as with a singular operator.
  bool add(std::vector<Complex> column, double below) {
    for (std::size_t row = 0; row < rotations_.size(); ++row) {
      const auto [cosine, sine] = rotations_[row];
      const Complex top = std::exchange(column[row], (std::conj(cosine) * column[row]) + (sine * column[row + 1]));
      column[row + 1] = (cosine * column[row + 1]) - (sine * top);
    }
    const double norm = std::hypot(std::abs(column.back()), below);
    if (!(norm > 0)) return false;
    const auto [cosine, sine] = rotations_.emplace_back(column.back() / norm, below / norm);
    column.back() = norm;
    columns_.push_back(std::move(column));
    const Complex last = std::exchange(target_.back(), std::conj(cosine) * target_.back());
    target_.push_back(-sine * last);
    return true;
  }

  [[nodiscard]] double residual() const { return std::abs(target_.back()); }

  [[nodiscard]] std::vector<Complex> solution() const {
    std::vector<Complex> weights(target_.begin(), target_.end() - 1);
    for (std::size_t column = weights.size(); column-- > 0;) {
      weights[column] /= columns_[column][column];
      for (std::size_t row = 0; row < column; ++row) weights[row] -= columns_[column][row] * weights[column];
    }
    return weights;
  }

 private:
  std::vector<std::vector<Complex>> columns_;
  std::vector<std::pair<Complex, double>> rotations_;
  std::vector<Complex> target_;
};

std::vector<Complex> numbers(const at::Tensor& vector) {
  if (!has_values(vector)) return std::vector<Complex>(vector.size(0), 1);
  const at::Tensor host = vector.to(at::kCPU, at::kComplexDouble).resolve_conj().contiguous();
  const auto* first = static_cast<const Complex*>(host.const_data_ptr());
  return {first, first + host.size(0)};
}

at::Tensor vector_like(std::vector<Complex> numbers, const at::Tensor& like) {
  const at::Tensor host = at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kComplexDouble);
  return (like.is_complex() ? host : at::real(host)).clone(at::MemoryFormat::Contiguous).to(like.options());
}

/// Takes the rows of `basis` out of `vector`, and returns how much of each it held. The second pass undoes rounding.
at::Tensor orthogonalize(const at::Tensor& vector, const at::Tensor& basis) {
  const auto pass = [&] {
    at::Tensor overlaps = basis.mv(vector.conj()).conj();
    vector.addmv_(basis.t(), overlaps, 1, -1);
    return overlaps;
  };
  const at::Tensor first = pass();
  return first + pass();
}

}  // namespace

at::Tensor conjugate_gradients(const Product& multiply, const at::Tensor& b, const SolveOptions& options) {
  const auto improve = [&](const at::Tensor& x, const at::Tensor& residual, Convergence& convergence) {
    const at::Tensor direction = residual.clone();
    double squared = real_dot(residual, residual);
    while (convergence.continues(std::sqrt(squared))) {
      const at::Tensor image = multiply(direction);
      const double curvature = real_dot(direction, image);
      if (!(curvature > 0)) throw Error("CG broke down: the operator is singular or not positive definite. Use gmres.");
      x.add_(direction, squared / curvature);
      residual.sub_(image, squared / curvature);
      const double previous = std::exchange(squared, real_dot(residual, residual));
      direction.mul_(squared / previous).add_(residual);
    }
  };
  return refine("CG", multiply, b, options, /*rehearsal=*/2, improve);
}

at::Tensor gmres(const Product& multiply, const at::Tensor& b, const SolveOptions& options) {
  const std::int64_t most = std::min(options.restart, b.size(0));
  const at::Tensor basis = at::empty({most + 1, b.size(0)}, b.options());
  const auto improve = [&](const at::Tensor& x, const at::Tensor& residual, Convergence& convergence) {
    double norm = length(residual);
    LeastSquares problem(norm);
    basis[0].copy_(residual);
    for (std::int64_t known = 0; known < most && convergence.continues(problem.residual()); ++known) {
      const at::Tensor next = basis[known + 1].copy_(multiply(basis[known].div_(norm)));
      const at::Tensor overlaps = orthogonalize(next, basis.narrow(0, 0, known + 1));
      norm = length(next);
      if (!problem.add(numbers(overlaps), norm)) break;
    }
    const at::Tensor weights = vector_like(problem.solution(), b);
    x.addmv_(basis.narrow(0, 0, weights.size(0)).t(), weights);
  };
  return refine("GMRES", multiply, b, options, /*rehearsal=*/most, improve);
}

}  // namespace dryfit::operators
