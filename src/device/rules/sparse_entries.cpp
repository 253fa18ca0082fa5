// Adding, merging and matching the entries of sparse tensors: all that sparse gradients need.

#include <ATen/ScalarOps.h>
#include <ATen/native/SparseTensorUtils.h>

#include "device/dispatch/shapes.h"
#include "device/rules/sparse.h"
#include "device/session.h"
#include "device/sparse_parts.h"
#include "device/values/values.h"

// torch exports these, but ships no header for them. Its shared sparse code reaches the hardware through the stubs.
namespace at::native {
using KnownPositions = const std::optional<Tensor>&;
using FlattenIndices = Tensor (*)(const Tensor&, IntArrayRef);
using MultiplyEntries = void (*)(Tensor&, const Tensor&, const Tensor&);
using MaskEntries = void (*)(Tensor&, const Tensor&, const Tensor&, KnownPositions);
using ProjectEntries = void (*)(Tensor&, const Tensor&, const Tensor&, KnownPositions, bool);
DECLARE_DISPATCH(FlattenIndices, flatten_indices_stub)
DECLARE_DISPATCH(MultiplyEntries, mul_sparse_sparse_out_stub)
DECLARE_DISPATCH(MaskEntries, sparse_mask_intersection_out_stub)
DECLARE_DISPATCH(ProjectEntries, sparse_mask_projection_out_stub)
// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): they are torch's names.
TORCH_API Tensor& _mul_dense_sparse_out(const Tensor& dense, const Tensor& sparse, Tensor& result);
TORCH_API Tensor& _mul_sparse_sparse_zero_dim_out(const Tensor& scalar, const Tensor& other, Tensor& result);
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)
}  // namespace at::native

namespace dryfit::device {
namespace {

using at::sparse::alias_into_sparse;

std::int64_t sparse_positions(const at::Tensor& sparse) {
  return c10::multiply_integers(sparse.sizes().slice(0, sparse.sparse_dim()));
}

at::Tensor flatten_indices(const at::Tensor& indices, c10::IntArrayRef sizes) {
  const DeviceLock lock;
  at::Tensor positions = at::empty({indices.size(1)}, indices.options().dtype(at::kLong));
  launch({.name = "flatten_indices", .work = {.launches = 2}, .reads = {indices}, .writes = {positions}});
  const Unrecorded only_values;
  positions.copy_(indices[0]);
  for (std::int64_t dim = 1; dim < indices.size(0); ++dim) positions.mul_(sizes[dim]).add_(indices[dim]);
  return positions;
}

/// Adds each entry to its place in `dense`.
void scatter_entries(const at::Tensor& dense, const at::Tensor& sparse, const at::Tensor& values,
                     const c10::Scalar& alpha) {
  const at::Tensor positions = at::sparse::flatten_indices(sparse._indices(), sparse.sizes());
  const at::Tensor rows = dense.view({sparse_positions(sparse), -1});
  rows.index_add_(0, positions, values.reshape({sparse._nnz(), rows.size(1)}), alpha);
}

void add_to_dense(const at::Tensor& dense, const at::Tensor& sparse, const c10::Scalar& alpha, const at::Tensor& out) {
  const c10::ScalarType dtype = at::result_type(dense, sparse);
  out.resize_as_(dense);
  const at::Tensor sum =
      out.scalar_type() == dtype && out.is_contiguous() ? out : at::empty(dense.sizes(), dense.options().dtype(dtype));
  sum.copy_(dense);
  at::Tensor values = sparse._values().to(dtype);
  if (values.numel() > 0 && sparse.is_coalesced()) {
    values = values.contiguous();
    const Work work{.kind = KernelKind::indexing,
                    .bytes_moved = static_cast<double>((3 * values.nbytes()) + sparse._indices().nbytes())};
    launch({.name = "add_sparse", .work = work, .reads = {sparse._indices(), values}, .writes = {sum}});
    const Unrecorded only_values;
    scatter_entries(sum, sparse, values, alpha);
  } else if (values.numel() > 0) {
    scatter_entries(sum, sparse, values, alpha);
  }
  out.copy_(sum);
}

// The entries are only joined. They are merged once there are more of them than a dense tensor has elements.
void add_sparse(const at::Tensor& left, const at::Tensor& right, const c10::Scalar& alpha, at::Tensor& out) {
  TORCH_CHECK(right.is_sparse(), "add(sparse, dense) is not supported. Use add(dense, sparse) instead.");
  if (right._nnz() == 0) {
    at::copy_sparse_to_sparse_(out, left);
    return;
  }
  if (left._nnz() == 0) {
    at::mul_out(out, right, at::native::wrapped_scalar_tensor(alpha));
    return;
  }
  TORCH_CHECK(left.sparse_dim() == right.sparse_dim(), "add: expected 'self' and 'other' to have same density");
  const at::Tensor scaled = alpha.equal(1) ? right._values() : right._values().mul(alpha);
  const at::Tensor indices = at::cat({left._indices(), right._indices()}, 1);
  const at::Tensor values = at::cat({left._values(), scaled}).to(out.scalar_type());
  out.resize_as_(right);
  alias_into_sparse(out, indices, values);
  out._coalesced_(false);
  if (out._nnz() <= out.numel()) return;
  const at::Tensor merged = out.coalesce();
  alias_into_sparse(out, merged._indices(), merged._values());
}

void check_addition(const at::Tensor& left, const at::Tensor& right, const at::Tensor& out) {
  TORCH_CHECK(left.sizes() == right.sizes(), "add: expected 'self' and 'other' to have same size, but ", left.sizes(),
              " != ", right.sizes());
  TORCH_CHECK(c10::canCast(at::result_type(left, right), out.scalar_type()), "Can't convert result type ",
              at::result_type(left, right), " to output ", out.scalar_type());
}

void add_coo(Call& call) {
  const at::Tensor left = call.tensor("self");
  at::Tensor out = call.tensor("out");
  check_addition(left, call.tensor("other"), out);
  if (left.is_sparse()) {
    add_sparse(left, call.tensor("other"), call.argument("alpha").toScalar(), out);
  } else {
    add_to_dense(left, call.tensor("other"), call.argument("alpha").toScalar(), out);
  }
}

void add_compressed(Call& call) {
  const at::Tensor left = call.tensor("self");
  const at::Tensor right = call.tensor("other");
  const at::Tensor out = call.tensor("out");
  check_addition(left, right, out);
  if (!left.has_storage() && !right.has_storage()) {
    combine_compressed(call, left, right, out);
    return;
  }
  out.resize_as_(left.has_storage() ? left : right).copy_(left.has_storage() ? left : right);
  const auto parts = dense_parts(left.has_storage() ? right : left);
  const Work work{.kind = KernelKind::indexing,
                  .bytes_moved = static_cast<double>((3 * parts[2].nbytes()) + parts[1].nbytes())};
  launch({.name = "add_sparse", .work = work, .reads = {parts.begin(), parts.end()}, .writes = {out}});
  const Unrecorded only_values;
  const c10::Scalar alpha = call.argument("alpha").toScalar();
  if (!left.has_storage()) out.mul_(alpha);
  out.add_((left.has_storage() ? right : left).to_sparse(), left.has_storage() ? alpha : 1);
}

/// Leaves the distinct positions, in order, at the start of `positions`, and in `targets` each entry's place among
/// them.
std::int64_t find_distinct(const at::Tensor& positions, const at::Tensor& targets, std::int64_t most) {
  streams().synchronize();
  const Contents contents = computed_contents_of(positions);
  note_shape_from(contents);
  if (contents > Contents::typical) {
    recorder().assume(
        "A sparse tensor's indices need real data, and are taken to be all different. That is the upper bound.");
    forget_values(positions, 0);
    forget_values(targets, 0);
    return std::min(positions.numel(), most);
  }
  const PlainDispatch plain;
  const auto found = at::_unique(values_of(positions), /*sorted=*/true, /*return_inverse=*/true);
  const at::Tensor& distinct = std::get<0>(found);
  copy_values(positions.narrow(0, 0, distinct.numel()), distinct, contents);
  copy_values(targets, std::get<1>(found), contents);
  return distinct.numel();
}

void coalesce(Call& call) {
  const at::Tensor self = call.tensor("self");
  const std::int64_t count = self._nnz();
  if (count < 2) {
    call.result(self.clone()._coalesced_(true));
    return;
  }
  at::Tensor positions = at::sparse::flatten_indices(self._indices(), self.sizes(), /*force_clone=*/true);
  const at::Tensor targets = at::empty({count}, positions.options());
  const at::Tensor offsets = at::empty({count}, positions.options());
  temporary((16 * count) + (count / 512) + 255);  // The merge sort's second buffers, and its tiles' bounds.
  temporary((count / 170) + 1400);                // The tiles' counts of distinct positions.
  launch({.name = "coalesce_sort",
          .work = {.kind = KernelKind::sorting, .launches = 6},
          .reads = {positions, targets},
          .writes = {positions, offsets}});
  const std::int64_t distinct = find_distinct(positions, targets, sparse_positions(self));
  positions.resize_({1, distinct});
  at::DimVector sizes(self._values().sizes());
  sizes[0] = distinct;
  const at::Tensor sums = at::empty(sizes, self._values().options());
  const at::Tensor values = self._values().contiguous();
  launch({.name = "coalesce", .work = {.kind = KernelKind::indexing}, .reads = {values, targets}, .writes = {sums}});
  {
    const Unrecorded only_values;
    sums.zero_().index_add_(0, targets, values);
  }
  const std::int64_t dims = self.sparse_dim();
  const at::Tensor indices = dims == 1 ? positions : at::empty({dims, distinct}, positions.options());
  for (std::int64_t dim = dims - 1; dims != 1 && dim >= 0; --dim) {
    const at::Tensor row = indices.narrow(0, dim, 1).copy_(positions);
    row.add_(positions.div_(self.size(dim), "trunc"), -self.size(dim));
  }
  call.result(at::_sparse_coo_tensor_unsafe(indices, sums, self.sizes(), self.options())._coalesced_(true));
}

/// Gives `result` the entries of `source`, each of which is looked up among those of `table`.
void match_entries(at::Tensor& result, const at::Tensor& source, const at::Tensor& table, bool has_positions) {
  const DeviceLock lock;
  const at::TensorOptions integers = source._indices().options();
  const at::Tensor counter = at::arange(std::max(source._nnz(), table._nnz()), integers);
  const at::Tensor positions = at::empty({has_positions ? 0 : table._nnz()}, integers);
  std::tuple<at::Tensor, at::Tensor> sorted;
  if (!table.is_coalesced()) sorted = positions.zero_().sort();
  const at::Tensor matches = at::empty({2, source._nnz()}, integers);
  temporary(8);  // The search's unused result.
  const at::Tensor indices = source._indices().clone();
  at::DimVector sizes = at::infer_size_dimvector(source._values().sizes(), table._values().sizes().slice(1));
  const at::Tensor values = at::empty(sizes, source._values().options().dtype(result.dtype()));
  record_kernel({.name = "match_sparse",
                 .work = {.kind = KernelKind::indexing, .launches = 3},
                 .reads = {indices, source._values(), table._indices(), table._values()},
                 .writes = {matches, values}});
  at::sparse::get_sparse_impl(result)->raw_resize_(source.sparse_dim(), source.dense_dim(),
                                                   at::infer_size_dimvector(source.sizes(), table.sizes()));
  const bool is_coalesced = source.is_coalesced();
  alias_into_sparse(result, indices, values);
  result._coalesced_(is_coalesced);
}

// The coalesced one is searched, or else the larger.
void multiply_entries(at::Tensor& result, const at::Tensor& left, const at::Tensor& right) {
  TORCH_CHECK(left.dim() == right.dim() && left.sparse_dim() == right.sparse_dim() &&
                  left.sizes().slice(0, left.sparse_dim()) == right.sizes().slice(0, right.sparse_dim()),
              "mul(): expects sparse inputs with equal dimensionality, number of sparse dimensions, and shape of "
              "sparse dimensions");
  const bool searches_left =
      left.is_coalesced() != right.is_coalesced() ? left.is_coalesced() : left._nnz() >= right._nnz();
  match_entries(result, searches_left ? right : left, searches_left ? left : right, /*has_positions=*/false);
}

void multiply_coo(Call& call) {
  const at::Tensor left = call.tensor("self");
  const at::Tensor right = call.tensor("other");
  at::Tensor out = call.tensor("out");
  if (!left.is_sparse() || !right.is_sparse()) {
    at::native::_mul_dense_sparse_out(left.is_sparse() ? right : left, left.is_sparse() ? left : right, out);
  } else if (left.dim() == 0 || right.dim() == 0) {
    at::native::_mul_sparse_sparse_zero_dim_out(left.dim() == 0 ? left : right, left.dim() == 0 ? right : left, out);
  } else {
    multiply_entries(out, left, right);
  }
}

}  // namespace

void install_sparse_helpers(Installation& installation) {
  using at::Tensor;
  using at::native::KnownPositions;
  installation.replace_stub(at::native::flatten_indices_stub, flatten_indices);
  installation.replace_stub(at::native::mul_sparse_sparse_out_stub, multiply_entries);
  installation.replace_stub(at::native::sparse_mask_intersection_out_stub,
                            [](Tensor& result, const Tensor& table, const Tensor& mask, KnownPositions positions) {
                              match_entries(result, mask, table, positions.has_value());
                            });
  installation.replace_stub(at::native::sparse_mask_projection_out_stub,
                            [](Tensor& result, const Tensor& table, const Tensor& source, KnownPositions positions,
                               bool /*sums*/) { match_entries(result, source, table, positions.has_value()); });
}

void add_sparse_entry_rules(RuleTable& coo, RuleTable& compressed) {
  coo.add({"add.out"}, {.run = add_coo});
  coo.add({"mul.out"}, {.run = multiply_coo});
  coo.add({"_coalesce"}, {.run = coalesce});
  compressed.add({"add.out"}, {.run = add_compressed});
}

}  // namespace dryfit::device
