// Without Python there are few Meta kernels, so these also test the rules for linear algebra.

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include "dryfit/error.h"
#include "dryfit/operator_analysis.h"
#include "dryfit/pytree.h"
#include "dryfit/virtual_gpu.h"

namespace dryfit {
namespace {

TEST(Operators, EveryKindIsSizedWithoutPython) {
  constexpr std::int64_t kSize = 50'000'000;
  for (const std::string& kind : operator_kinds()) {
    for (const char* method : {"mv", "inv"}) {
      SCOPED_TRACE(kind + " " + method);
      const OperatorRow row = analyze_operator(kind, {.sizes = {kSize}, .method = method, .timing = false}).rows.at(0);
      const OperatorMemory& bytes = row.value.memory_bytes;
      EXPECT_EQ(bytes.output, 4 * kSize);
      // The gradient is as large as the parameters, which are the arguments less the vector and any indices.
      const std::int64_t index_bytes =
          kind == "sparse" ? kSize * 8 * 2 * 8 : 0;  // Eight entries a row, two int64 each.
      EXPECT_EQ(row.gradient.memory_bytes.output, bytes.argument - index_bytes - (4 * kSize) + 4);
    }
  }
}

TEST(Operators, ADenseSolveTakesOneCopyOfItsMatrix) {
  const Operator matrix = operators::dense(at::empty({200'000, 200'000}, at::kMeta));
  EXPECT_NEAR(static_cast<double>(OperatorAnalysis().analyze_memory(matrix, "inv").temp), 160e9, 1e8);
}

TEST(Operators, TriangularSolvesAreLaidOutAsOnTheHost) {
  const auto solve = [](c10::Device device) {
    return at::linalg_solve_triangular(at::ones({2, 1, 5, 5}, device), at::ones({3, 5, 4}, device), /*upper=*/true);
  };
  const at::Tensor real = solve(at::kCPU);
  const VirtualGpu gpu;
  const at::Tensor predicted = solve(at::kCUDA);
  EXPECT_EQ(predicted.sizes(), real.sizes());
  EXPECT_EQ(predicted.strides(), real.strides());
}

TEST(Operators, ASubclassIsSolvedAndDifferentiated) {
  struct Shifted final : LinearOperator {
    using LinearOperator::LinearOperator;
    [[nodiscard]] at::Tensor apply(const Tensors& parameters, const at::Tensor& vector) const override {
      return (parameters[0] * vector) + vector.roll(1);
    }
  };
  const at::Tensor weights = at::linspace(2, 3, 6, at::kDouble).requires_grad_();
  const Operator matrix = std::make_shared<Shifted>(6, 6, Tensors{weights});
  const auto [value, gradient] =
      OperatorAnalysis().make_memory_parametrised_grad(parametrise(matrix), "inv").value_and_grad({weights});
  const at::Tensor dense = at::inverse(weights.diag() + at::eye(6, at::kDouble).roll(1, 0)).sum();
  dense.backward();
  EXPECT_EQ(pytree_difference(Tensors{value, gradient[0]}, Tensors{dense, weights.grad()}), std::nullopt);
  EXPECT_THROW(assert_pytree_allclose(value, dense + 1e-9), Error);
}

}  // namespace
}  // namespace dryfit
