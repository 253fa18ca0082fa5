// Factorisations and solves, by cuSOLVER and cuBLAS.

#include <c10/util/strides.h>
#include <fmt/format.h>

#include "device/rules/rules.h"

namespace dryfit::device {
namespace {

/// The work of `share` of the products [n x n] by [n x columns], one for each of the matrices.
void count_elimination(Call& call, const at::Tensor& matrices, std::int64_t columns, double share) {
  const std::int64_t size = matrices.size(-1);
  const std::int64_t batch = c10::multiply_integers(matrices.sizes().slice(0, matrices.dim() - 2));
  Work& work = call.work();
  work.matrix = {batch, size, columns, size};
  work.flops += 2 * share * elements(matrices) * static_cast<double>(columns);
  work.arithmetic = arithmetic_for(call.gpu(), matrices.scalar_type(), /*allows_tf32=*/false);
}

void count_lu(Call& call, const at::Tensor& matrices) {
  // Of an m x n matrix with m >= n, LU takes m n^2 - n^3 / 3 FLOPs.
  const std::int64_t shorter = std::min(matrices.size(-2), matrices.size(-1));
  const std::int64_t longer = std::max({matrices.size(-2), matrices.size(-1), std::int64_t{1}});
  count_elimination(call, matrices, shorter,
                    (1 - (static_cast<double>(shorter) / 3 / static_cast<double>(longer))) / 2);
}

void note_solver_workspace(Call& call) {
  call.assume(fmt::format("Uncounted: the workspace that cuSOLVER asks for in {}.", call.name()));
}

// The factors are written over a copy of the input, which is the first result.
void lu_factor(Call& call) {
  call.infer();
  count_lu(call, call.tensor("A"));
  note_solver_workspace(call);
}

void cholesky_factor(Call& call) {
  call.infer();
  count_elimination(call, call.tensor("self"), call.tensor("self").size(-1), 1.0 / 6);
  note_solver_workspace(call);
}

void lu_solve(Call& call) {
  call.infer();
  const at::Tensor factors = call.tensor("LU");
  if (!factors.mT().is_contiguous()) call.scratch(factors.numel() * factors.element_size());
  const at::Tensor solution = call.result_tensor(0);
  count_elimination(call, factors, elements(factors) == 0 ? 0 : solution.numel() * factors.size(-1) / factors.numel(),
                    1);
  call.use_cublas();
}

// One result is the LU factors, which the gradient uses again.
void general_solve(Call& call) {
  call.infer();
  const at::Tensor matrices = call.tensor("A");
  if (matrices.numel() == 0) return;
  count_elimination(call, matrices, call.result_tensor(0).numel() * matrices.size(-1) / matrices.numel(), 1);
  count_lu(call, matrices);
  call.use_cublas();
  note_solver_workspace(call);
}

// It solves for the identity, and drops the factors.
void invert(Call& call) {
  call.infer();
  const at::Tensor matrices = call.tensor("A");
  call.scratch(matrices.numel() * matrices.element_size());
  count_elimination(call, matrices, matrices.size(-1), 1);
  count_lu(call, matrices);
  call.use_cublas();
  note_solver_workspace(call);
}

void triangular_solve(Call& call) {
  const at::Tensor matrices = call.tensor("self");
  const at::Tensor given = call.tensor("B");
  const bool left = call.flag("left");
  TORCH_CHECK(matrices.dim() >= 2 && given.dim() >= 2 && matrices.size(-1) == matrices.size(-2) &&
                  matrices.size(-1) == given.size(left ? -2 : -1),
              "linalg.solve_triangular: Incompatible shapes of A and B (", matrices.sizes(), " and ", given.sizes(),
              ")");
  at::DimVector sizes =
      at::infer_size_dimvector(matrices.sizes().slice(0, matrices.dim() - 2), given.sizes().slice(0, given.dim() - 2));
  sizes.append({matrices.size(-2), matrices.size(-1)});
  const at::Tensor each = matrices.expand(sizes);
  sizes[sizes.size() - 2] = given.size(-1);
  sizes.back() = given.size(-2);
  at::DimVector strides = c10::contiguous_strides(sizes);
  std::swap(sizes[sizes.size() - 2], sizes.back());
  std::swap(strides[strides.size() - 2], strides.back());
  call.output(sizes, strides, matrices.scalar_type());
  if (!each.is_contiguous() && !each.mT().is_contiguous()) call.scratch(each.numel() * each.element_size());
  count_elimination(call, each, given.size(left ? -1 : -2), 0.5);
  call.use_cublas();
}

}  // namespace

void add_linalg_rules(RuleTable& table) {
  constexpr KernelKind kProducts = KernelKind::matmul;
  table.add({"linalg_lu_factor_ex"}, {.run = lu_factor, .kind = kProducts});
  table.add({"linalg_cholesky_ex"}, {.run = cholesky_factor, .kind = kProducts});
  table.add({"linalg_lu_solve"}, {.run = lu_solve, .kind = kProducts});
  table.add({"_linalg_solve_ex"}, {.run = general_solve, .kind = kProducts});
  table.add({"linalg_inv_ex"}, {.run = invert, .kind = kProducts});
  table.add({"linalg_solve_triangular"}, {.run = triangular_solve, .kind = kProducts});
}

}  // namespace dryfit::device
