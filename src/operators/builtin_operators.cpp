// One well-conditioned operator of each kind, at any size.

#include <ATen/ATen.h>

#include "operators/analysis.h"

namespace dryfit::operators {
namespace {

constexpr std::int64_t kLargestBlock = 8;
constexpr std::int64_t kRank = 8;
constexpr std::int64_t kSparseEntries = 8;

at::Tensor positive(std::int64_t size, at::TensorOptions like) {
  const c10::ScalarType dtype = like.dtype().toScalarType();
  return at::rand({size}, like.dtype(c10::toRealValueType(dtype))).add_(3).to(dtype);
}
at::Tensor small(c10::IntArrayRef sizes, double bound, at::TensorOptions like) {
  return at::empty(sizes, like).uniform_(-bound, bound);
}

at::Tensor dominant(c10::IntArrayRef sizes, at::TensorOptions like) {
  at::Tensor matrices = small(sizes, 1 / static_cast<double>(sizes.back()), like);
  matrices.diagonal(0, -2, -1).add_(3);
  return matrices;
}

Operator some_dense(std::int64_t size, at::TensorOptions like) { return dense(dominant({size, size}, like)); }

Operator some_positive_definite(std::int64_t size, at::TensorOptions like) {
  const at::Tensor half = dominant({size, size}, like);
  return dense(half + half.mH(), Structure::positive_definite);
}

Operator some_triangular(std::int64_t size, at::TensorOptions like) {
  return dense(dominant({size, size}, like).tril_(), Structure::lower_triangular);
}

Operator some_diagonal(std::int64_t size, at::TensorOptions like) { return operators::diagonal(positive(size, like)); }

Operator some_tridiagonal(std::int64_t size, at::TensorOptions like) {
  return tridiagonal(positive(size, like), small({size - 1}, 1, like), small({size - 1}, 1, like));
}

Operator some_block_diagonal(std::int64_t size, at::TensorOptions like) {
  std::int64_t block = kLargestBlock;
  while (size % block != 0) --block;
  return block_diagonal(dominant({size / block, block, block}, like));
}

Operator some_low_rank(std::int64_t size, at::TensorOptions like) {
  return low_rank(small({size, kRank}, 1.0 / kRank, like), small({size, kRank}, 1 / static_cast<double>(size), like),
                  positive(size, like));
}

Operator some_function(std::int64_t size, at::TensorOptions like) {
  const auto stencil = [](const Tensors& parameters, const at::Tensor& vector) {
    return (parameters[0] * vector) - vector.roll(1) - vector.roll(-1);
  };
  return function(stencil, size, size, {positive(size, like)}, Structure::positive_definite);
}

Operator some_sparse(std::int64_t size, at::TensorOptions like) {
  const at::Tensor own = at::arange(size, like.dtype(at::kLong));
  const at::Tensor others = at::randint(size, {(kSparseEntries - 1) * size}, own.options());
  return sparse(at::stack({own.repeat(kSparseEntries), at::cat({own, others})}),
                at::cat({positive(size, like), small(others.sizes(), 1.0 / kSparseEntries, like)}), size, size);
}

}  // namespace

std::vector<BuiltinOperator> builtin_operators() {
  using Like = at::TensorOptions;
  return {
      {"dense", "a general matrix, whose own solver is LU", some_dense},
      {"positive-definite", "a dense symmetric matrix, whose own solver is Cholesky", some_positive_definite},
      {"triangular", "a dense lower triangle, whose own solver is substitution", some_triangular},
      {"diagonal", "one vector, whose own solver is division", some_diagonal},
      {"tridiagonal", "three bands, whose own solver is elimination with row exchanges", some_tridiagonal},
      {"block-diagonal", "blocks of the largest size up to 8 that divides the whole, whose own solver is LU",
       some_block_diagonal},
      {"low-rank", "a diagonal plus a product of rank 8, whose own solver is Woodbury's identity", some_low_rank},
      {"function", "a periodic three-point stencil without a matrix, whose own solver is CG", some_function},
      {"sum", "tridiagonal plus low-rank, whose own solver is GMRES",
       [](std::int64_t size, Like like) { return some_tridiagonal(size, like) + some_low_rank(size, like); }},
      {"product", "tridiagonal times diagonal, solved factor by factor",
       [](std::int64_t size, Like like) { return some_tridiagonal(size, like) * some_diagonal(size, like); }},
      {"scaled", "a trainable number times a tridiagonal operator",
       [](std::int64_t size, Like like) { return scale(some_tridiagonal(size, like), at::full({}, 2, like)); }},
      {"transposed", "the transpose of a general matrix, whose own solver is LU",
       [](std::int64_t size, Like like) { return transpose(some_dense(size, like)); }},
      {"sparse", "8 entries in each row, whose own solver is GMRES", some_sparse},
  };
}

}  // namespace dryfit::operators
