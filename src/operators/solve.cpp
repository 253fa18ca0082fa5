// Chooses a solver, checks its answer, and differentiates it.

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/text.h"
#include "dryfit/error.h"
#include "operators/checks.h"
#include "operators/solvers.h"

namespace dryfit {

void validate(const SolveOptions& options) {
  const std::vector<std::string> solvers = {"auto", "lu", "cholesky", "cg", "gmres"};
  if (std::ranges::find(solvers, options.solver) == solvers.end()) {
    throw UsageError(fmt::format("Unknown solver '{}'. {}The solvers are {}.", printable(options.solver),
                                 did_you_mean(options.solver, solvers), join(solvers, ", ")));
  }
  if (options.rtol && !(*options.rtol > 0 && *options.rtol < 1)) {
    throw UsageError(fmt::format("rtol must be between 0 and 1, but is {}.", *options.rtol));
  }
  if (options.max_iterations < 1 || options.restart < 1) {
    throw UsageError(fmt::format("max_iterations and restart must be at least 1, but are {} and {}.",
                                 options.max_iterations, options.restart));
  }
}

namespace operators {
namespace {

using torch::autograd::AutogradContext;

at::Tensor multiply_by(const LinearOperator& matrix, const at::Tensor& vector, bool transposed) {
  return transposed ? matrix.apply_transposed(matrix.parameters(), vector) : matrix.mv(vector);
}

// Rounding hides most singular matrices from their pivots, but not from the residual.
Solver verified(const Operator& matrix, Solver solver) {
  return [matrix, solver = std::move(solver)](const at::Tensor& b, bool transposed) {
    constexpr double kLargestMiss = 0.1;
    at::Tensor x = solver(b, transposed);
    check_vector(*matrix, x, matrix->columns(), "what its solver returns");
    const at::Tensor residual = multiply_by(*matrix, x, transposed) - b;
    const double miss = read(largest(residual)).value_or(0);
    const double size = read(largest(b)).value_or(0);
    if (!std::isfinite(size)) throw Error("The right-hand side of a solve has an infinite or NaN entry.");
    if (!std::isfinite(miss)) fail_singular("the solution is infinite or NaN");
    if (miss > kLargestMiss * size) fail_singular(fmt::format("the relative residual is {:.2g}", miss / size));
    return x;
  };
}

Solver choose_solver(const Operator& matrix, const SolveOptions& options) {
  if (options.solver == "lu") return verified(matrix, lu_solver(matrix->as_matrix()));
  if (options.solver == "cholesky") {
    return verified(matrix, cholesky_solver(dense(matrix->as_matrix(), Structure::positive_definite)->parameters()[0]));
  }
  if (options.solver == "auto") {
    if (Solver direct = matrix->factorize(matrix->parameters())) return verified(matrix, std::move(direct));
  }
  const bool symmetric =
      options.solver == "cg" || (options.solver == "auto" && matrix->structure() == Structure::positive_definite);
  return [=](const at::Tensor& b, bool transposed) {
    const Product multiply = [&](const at::Tensor& vector) { return multiply_by(*matrix, vector, transposed); };
    return (symmetric ? conjugate_gradients : gmres)(multiply, b, options);
  };
}

struct Solved final : torch::CustomClassHolder {
  Solver solver;
};

// Where b - A x = 0, a change in b or A moves x by the inverse of A times the change in that residual. So x is given
// the residual as its input, and autograd carries the second solve's result on to whatever A and b were made from.
struct SolveGradient : torch::autograd::Function<SolveGradient> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*residual*/, const at::Tensor* solution,
                            const LinearOperator* matrix, const Solver* solver) {
    auto solved = c10::make_intrusive<Solved>();
    solved->solver = *solver;
    context->saved_data["solved"] = c10::IValue::make_capsule(solved);
    context->save_for_backward(matrix->parameters());
    return solution->detach();
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    if (at::GradMode::is_enabled()) {
      throw UsageError("inv has no second derivative. Drop create_graph, or solve with as_matrix() and torch.linalg.");
    }
    context->get_saved_variables();  // Throws if a parameter has since been changed in place.
    const Solver& solver = static_cast<const Solved&>(*context->saved_data["solved"].toCapsule()).solver;
    return {solver(gradients[0].conj().resolve_conj().contiguous(), /*transposed=*/true).conj(), {}, {}, {}};
  }
};

}  // namespace

at::Tensor solve(const Operator& matrix, const at::Tensor& b, const SolveOptions& options) {
  validate(options);
  if (matrix->rows() != matrix->columns()) {
    throw UsageError(fmt::format("Only a square operator has an inverse, but this is {}.", describe(*matrix)));
  }
  check_vector(*matrix, b, matrix->rows(), "the right-hand side");
  if (c10::toRealValueType(b.scalar_type()) != at::kFloat && !is_double(b)) {
    throw UsageError(fmt::format("inv needs float32 or float64, or their complex types, but the operator is {}.",
                                 describe(*matrix)));
  }
  Solver solver;
  at::Tensor solution;
  {
    const at::NoGradGuard no_gradients;
    solver = choose_solver(matrix, options);
    solution = solver(b, /*transposed=*/false).resolve_conj().detach();
  }
  if (!at::GradMode::is_enabled()) return solution;
  const at::Tensor residual = b - matrix->mv(solution);
  return residual.requires_grad() ? SolveGradient::apply(residual, &solution, matrix.get(), &solver) : solution;
}

}  // namespace operators
}  // namespace dryfit
