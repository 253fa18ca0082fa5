// The operators that are made of tensors or of a function.

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "dryfit/error.h"
#include "operators/checks.h"
#include "operators/solvers.h"

namespace dryfit::operators {
namespace {

class Dense final : public LinearOperator {
 public:
  using LinearOperator::LinearOperator;

  [[nodiscard]] at::Tensor apply(const Tensors& parameters, const at::Tensor& vector) const override {
    return parameters[0].mv(vector);
  }
  [[nodiscard]] at::Tensor apply_transposed(const Tensors& parameters, const at::Tensor& vector) const override {
    return parameters[0].t().mv(vector);
  }
  [[nodiscard]] Solver factorize(const Tensors& parameters) const override {
    if (structure() == Structure::general) return lu_solver(parameters[0]);
    if (structure() == Structure::positive_definite) return cholesky_solver(parameters[0]);
    return triangular_solver(parameters[0], structure() == Structure::upper_triangular);
  }
};

class Diagonal final : public LinearOperator {
 public:
  using LinearOperator::LinearOperator;

  [[nodiscard]] at::Tensor apply(const Tensors& parameters, const at::Tensor& vector) const override {
    return parameters[0] * vector;
  }
  [[nodiscard]] at::Tensor apply_transposed(const Tensors& parameters, const at::Tensor& vector) const override {
    return apply(parameters, vector);
  }
  [[nodiscard]] Solver factorize(const Tensors& parameters) const override { return diagonal_solver(parameters[0]); }
};

class Tridiagonal final : public LinearOperator {
 public:
  using LinearOperator::LinearOperator;

  [[nodiscard]] at::Tensor apply(const Tensors& bands, const at::Tensor& vector) const override {
    const auto head = [this](const at::Tensor& whole) { return whole.narrow(0, 0, rows() - 1); };
    const auto tail = [this](const at::Tensor& whole) { return whole.narrow(0, 1, rows() - 1); };
    at::Tensor result = bands[0] * vector;
    tail(result).addcmul_(bands[1], head(vector));
    head(result).addcmul_(bands[2], tail(vector));
    return result;
  }
  [[nodiscard]] at::Tensor apply_transposed(const Tensors& bands, const at::Tensor& vector) const override {
    return apply({bands[0], bands[2], bands[1]}, vector);
  }
  [[nodiscard]] Solver factorize(const Tensors& bands) const override {
    return tridiagonal_solver(bands[0], bands[1], bands[2]);
  }
};

class BlockDiagonal final : public LinearOperator {
 public:
  using LinearOperator::LinearOperator;

  [[nodiscard]] at::Tensor apply(const Tensors& parameters, const at::Tensor& vector) const override {
    return parameters[0].bmm(vector.reshape({parameters[0].size(0), -1, 1})).reshape(-1);
  }
  [[nodiscard]] at::Tensor apply_transposed(const Tensors& parameters, const at::Tensor& vector) const override {
    return apply({parameters[0].mT()}, vector);
  }
  [[nodiscard]] Solver factorize(const Tensors& parameters) const override { return lu_solver(parameters[0]); }
};

/// Its parameters are the left factor, the right factor and, perhaps, the diagonal.
class LowRank final : public LinearOperator {
 public:
  using LinearOperator::LinearOperator;

  [[nodiscard]] at::Tensor apply(const Tensors& parts, const at::Tensor& vector) const override {
    const at::Tensor result = parts[0].mv(parts[1].t().mv(vector));
    return parts.size() > 2 ? result.addcmul(parts[2], vector) : result;
  }
  [[nodiscard]] at::Tensor apply_transposed(const Tensors& parts, const at::Tensor& vector) const override {
    Tensors swapped = parts;
    std::swap(swapped[0], swapped[1]);
    return apply(swapped, vector);
  }

  [[nodiscard]] Solver factorize(const Tensors& parts) const override {
    const std::int64_t rank = parts[0].size(1);
    if (parts.size() == 2 && rank < rows()) {
      throw Error(fmt::format("The operator is singular: it has size {} but rank {} at most. Give it a diagonal.",
                              rows(), rank));
    }
    return parts.size() == 2 ? Solver() : low_rank_solver(parts[0], parts[1], parts[2]);
  }
};

class FromFunction final : public LinearOperator {
 public:
  using LinearOperator::LinearOperator;

  [[nodiscard]] at::Tensor apply(const Tensors& parameters, const at::Tensor& vector) const override {
    at::Tensor result = function(parameters, vector);
    // A sum would broadcast a wrong shape before `mv` saw it.
    if (!result.defined() || result.sizes() != c10::IntArrayRef{rows()}) {
      throw UsageError(fmt::format("The function of a {}x{} operator must return a vector of {}, but returned {}.",
                                   rows(), columns(), rows(), describe(result)));
    }
    return result;
  }

  std::function<at::Tensor(const Tensors&, const at::Tensor&)> function;
};

// A solver reads one triangle only, so a wrong claim would give a wrong answer.
void check_structure(const at::Tensor& matrix, Structure structure) {
  if (structure == Structure::general || !has_values(matrix)) return;
  if (structure == Structure::positive_definite) {
    const double tolerance = is_double(matrix) ? 1e-10 : 1e-4;
    if (!(read(largest(matrix - matrix.mH())) > tolerance * *read(largest(matrix)))) return;
    throw UsageError(
        fmt::format("The matrix is said to be positive definite, but is not {}. Leave its structure general.",
                    matrix.is_complex() ? "Hermitian" : "symmetric"));
  }
  if (read((structure == Structure::lower_triangular ? matrix.triu(1) : matrix.tril(-1)).any()) == 1) {
    throw UsageError("The matrix is said to be triangular, but its other half is not zero. Use tril() or triu().");
  }
}

}  // namespace

Operator dense(const at::Tensor& matrix, Structure structure) {
  if (matrix.defined() && matrix.layout() != at::kStrided) return sparse(matrix, structure);
  check_dimensions(matrix, 2, "A dense operator's matrix");
  auto made = std::make_shared<Dense>(matrix.size(0), matrix.size(1), Tensors{matrix}, structure);
  check_structure(matrix.detach(), structure);
  return made;
}

Operator diagonal(const at::Tensor& diagonal) {
  check_dimensions(diagonal, 1, "The diagonal");
  return std::make_shared<Diagonal>(diagonal.size(0), diagonal.size(0), Tensors{diagonal});
}

Operator tridiagonal(const at::Tensor& diagonal, const at::Tensor& lower, const at::Tensor& upper) {
  for (const at::Tensor& band : {diagonal, lower, upper}) check_dimensions(band, 1, "A band");
  const std::int64_t size = diagonal.size(0);
  if (lower.size(0) != size - 1 || upper.size(0) != size - 1) {
    throw UsageError(
        fmt::format("The lower and upper bands must be one shorter than the diagonal's {}, but are {} and {}.", size,
                    lower.size(0), upper.size(0)));
  }
  return std::make_shared<Tridiagonal>(size, size, Tensors{diagonal, lower, upper});
}

Operator block_diagonal(const at::Tensor& blocks) {
  check_dimensions(blocks, 3, "The blocks");
  return std::make_shared<BlockDiagonal>(blocks.size(0) * blocks.size(1), blocks.size(0) * blocks.size(2),
                                         Tensors{blocks});
}

Operator low_rank(const at::Tensor& left, const at::Tensor& right, const std::optional<at::Tensor>& diagonal) {
  Tensors parts = {left, right};
  for (const at::Tensor& factor : parts) check_dimensions(factor, 2, "A low-rank factor");
  if (left.size(1) != right.size(1) || left.size(1) == 0) {
    throw UsageError(
        fmt::format("Both factors need one column per rank, but they are {} and {}.", describe(left), describe(right)));
  }
  if (diagonal) {
    check_dimensions(*diagonal, 1, "The diagonal");
    if (diagonal->size(0) != left.size(0) || diagonal->size(0) != right.size(0)) {
      throw UsageError(fmt::format("A diagonal of {} does not fit a {}x{} operator.", diagonal->size(0), left.size(0),
                                   right.size(0)));
    }
    parts.push_back(*diagonal);
  }
  return std::make_shared<LowRank>(left.size(0), right.size(0), std::move(parts));
}

Operator function(std::function<at::Tensor(const Tensors&, const at::Tensor&)> apply, std::int64_t rows,
                  std::int64_t columns, Tensors parameters, Structure structure, at::TensorOptions like) {
  auto made = std::make_shared<FromFunction>(rows, columns, std::move(parameters), structure, like);
  made->function = std::move(apply);
  return made;
}

}  // namespace dryfit::operators
