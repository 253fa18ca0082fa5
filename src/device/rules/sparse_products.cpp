// Products of a sparse matrix and a dense one, which cuSPARSE computes.

#include <ATen/SparseCsrTensorUtils.h>

#include "device/rules/sparse.h"
#include "device/session.h"
#include "device/sparse_parts.h"

namespace dryfit::device {
namespace {

/// Each entry of `sparse` meets `width` elements, which it fetches from wherever they lie in `dense`.
void run_cusparse(Call& call, const at::Tensor& sparse, std::int64_t width, const std::vector<at::Tensor>& dense,
                  const at::Tensor& result) {
  const auto parts = dense_parts(sparse);
  const double products = elements(parts.back()) * static_cast<double>(width);
  Kernel kernel{.name = "sparse_" + call.name(), .reads = dense, .writes = {result}};
  kernel.work = {.kind = KernelKind::indexing, .flops = 2 * products};
  kernel.work.bytes_moved = products * static_cast<double>(dense.size() * dense[0].itemsize());
  kernel.reads.insert(kernel.reads.end(), parts.begin(), parts.end());
  for (const at::Tensor& part : parts) kernel.work.bytes_moved += static_cast<double>(part.nbytes());
  kernel.work.bytes_moved += static_cast<double>(result.nbytes());
  record_kernel(kernel);
  call.assume("Uncounted: the buffer that cuSPARSE asks for in a sparse product.");
}

void check_operands(const at::Tensor& left, const at::Tensor& right, std::int64_t dims) {
  TORCH_CHECK(left.dim() == dims && right.dim() == dims, "Expected ", dims, "-D tensors, but got ", left.dim(),
              "-D and ", right.dim(), "-D ones");
  TORCH_CHECK(left.size(-1) == right.size(-2) && (dims == 2 || left.size(0) == right.size(0)),
              "mat1 and mat2 shapes cannot be multiplied (", left.sizes(), " and ", right.sizes(), ")");
  TORCH_CHECK(left.scalar_type() == right.scalar_type(), "expected scalar type ", left.scalar_type(), " but found ",
              right.scalar_type());
}

bool is_column_major(const at::Tensor& matrix) { return matrix.mT().is_contiguous(); }

at::Tensor in_rows_or_columns(const at::Tensor& matrix) {
  return is_column_major(matrix) ? matrix : matrix.contiguous();
}

void check_coo_operands(const at::Tensor& sparse, const at::Tensor& dense, std::int64_t dims) {
  TORCH_CHECK(sparse.is_sparse() && dense.has_storage() && sparse.dense_dim() == 0,
              "Expected mat1 to be sparse, with scalar values, and mat2 to be dense");
  check_operands(sparse, dense, dims);
  TORCH_CHECK_NOT_IMPLEMENTED(!is_half(dense.scalar_type()) && (dense.is_floating_point() || dense.is_complex()),
                              "\"addmm_sparse_cuda\" not implemented for '", dense.scalar_type(), "'");
}

// The matrix is coalesced and compressed at every call, and the result goes through a copy that lies by columns.
void multiply_coo_by_dense(Call& call) {
  const at::Tensor dense = call.tensor("mat2");
  check_coo_operands(call.tensor("mat1"), dense, 2);
  const at::DimVector sizes = {call.tensor("mat1").size(0), dense.size(1)};
  const at::Tensor start = call.tensor("self").expand(sizes);
  const at::Tensor result = call.output(sizes, dense.scalar_type());
  const at::Tensor sparse = call.tensor("mat1").coalesce();
  if (sparse._nnz() == 0) {
    result.copy_(start).mul_(call.argument("beta").toScalar());
    return;
  }
  const at::Tensor row_starts = at::empty({sizes[0] + 1}, dense.options().dtype(at::kInt));
  record_kernel({.name = "coo_to_csr", .reads = {sparse._indices()[0].to(at::kInt)}, .writes = {row_starts}});
  const at::Tensor columns = sparse._indices()[1].to(at::kInt);
  if (call.argument("beta").toScalar().equal(0)) {
    result.zero_();
  } else if (!result.is_same(call.tensor("self"))) {
    result.copy_(start);
  }
  const at::Tensor by_columns = result.t().contiguous();
  run_cusparse(call, sparse, sizes[1], {in_rows_or_columns(dense)}, by_columns);
  if (!by_columns.is_alias_of(result)) result.copy_(by_columns.t());
}

// One product for each matrix of the batch, whose bounds the host reads first.
void multiply_coo_batch(Call& call) {
  check_coo_operands(call.tensor("self"), call.tensor("mat2"), 3);
  const at::Tensor given = call.tensor("self");
  const std::int64_t width = call.tensor("mat2").size(2);
  const at::Tensor result = call.output({given.size(0), given.size(1), width}, given.scalar_type());
  const at::Tensor dense = call.contiguous("mat2");
  const at::Tensor sparse = given.coalesce();
  const at::Tensor rows_and_columns = sparse._indices().narrow(0, 1, 2).to(at::kInt);
  streams().synchronize();
  run_cusparse(call, sparse, width, {dense}, result);
}

bool compresses_columns(const at::Tensor& sparse) {
  return sparse.layout() == at::kSparseCsc || sparse.layout() == at::kSparseBsc;
}

// cuSPARSE takes the sparse matrix first, and compressed by rows.
void multiply_compressed(Call& call, at::Tensor left, at::Tensor right, const at::Tensor& result) {
  const bool dense_is_first = left.has_storage();
  if (dense_is_first) std::tie(left, right) = std::pair(right.mT(), left.mT());
  if (compresses_columns(left)) {
    left = left.layout() == at::kSparseCsc ? left.to_sparse_csr()
                                           : left.to_sparse_bsr(left.values().sizes().slice(left.dim() - 1, 2));
  }
  const at::Tensor target = in_rows_or_columns(dense_is_first ? result.mT() : result);
  run_cusparse(call, left, right.size(-1), {in_rows_or_columns(right)}, target);
  if (!target.is_alias_of(result)) result.copy_(dense_is_first ? target.mT() : target);
}

void add_compressed_product(Call& call) {
  const at::Tensor left = call.tensor("mat1|batch1|self");
  const at::Tensor right = call.tensor("mat2|batch2");
  const at::Tensor out = call.tensor("out");
  check_operands(left, right, call.name() == "addmm" ? 2 : 3);
  if (!out.has_storage()) {
    combine_compressed(call, left, right, out);
    return;
  }
  at::DimVector sizes(left.sizes());
  sizes.back() = right.size(-1);
  const at::Tensor result = call.output(sizes, left.scalar_type());
  if (call.name() != "bmm") result.copy_(call.tensor("self"));
  multiply_compressed(call, left, left.has_storage() || right.has_storage() ? right : right.to_dense(), result);
}

void add_compressed_vector_product(Call& call) {
  const at::Tensor vector = call.tensor("vec");
  TORCH_CHECK(vector.dim() == 1, "addmv: Expected vec to be 1-D");
  check_operands(call.tensor("mat"), vector.unsqueeze(1), 2);
  const at::Tensor result = call.output({call.tensor("mat").size(0)}, vector.scalar_type());
  if (!call.argument("beta").toScalar().equal(0)) result.copy_(call.tensor("self"));
  multiply_compressed(call, call.tensor("mat"), vector.unsqueeze(1), result.unsqueeze(1));
}

// A dense product, computed only where `self` has entries. It is also the gradient of a sparse operand.
void sampled_product(Call& call) {
  const at::Tensor pattern = call.tensor("self");
  const at::Tensor left = call.tensor("mat1");
  const at::Tensor right = call.tensor("mat2");
  check_operands(left, right, std::max<std::int64_t>(left.dim(), 2));
  TORCH_CHECK(
      pattern.layout() == at::kSparseCsr && pattern.size(-2) == left.size(-2) && pattern.size(-1) == right.size(-1),
      "sampled_addmm: Expected self to be a CSR matrix of the product's shape");
  at::Tensor result = call.named("out").isNone() ? at::empty({0, 0}, pattern.options()) : call.tensor("out");
  if (!result.is_same(pattern)) {
    at::DimVector sizes(left.sizes());
    sizes.back() = right.size(-1);
    at::sparse_csr::get_sparse_csr_impl(result)->resize_(pattern._nnz(), sizes);
    result.copy_(pattern);
  }
  run_cusparse(call, result, left.size(-1), {in_rows_or_columns(left), in_rows_or_columns(right)},
               dense_parts(result).back());
  call.result(result);
}

}  // namespace

void add_sparse_product_rules(RuleTable& coo, RuleTable& compressed) {
  coo.add({"addmm"}, {.run = multiply_coo_by_dense});
  coo.add({"bmm"}, {.run = multiply_coo_batch});
  compressed.add({"addmm.out", "baddbmm.out", "bmm.out"}, {.run = add_compressed_product});
  compressed.add({"addmv.out"}, {.run = add_compressed_vector_product});
  compressed.add({"sparse_sampled_addmm"}, {.run = sampled_product});
}

}  // namespace dryfit::device
