// Operations that give a sparse result a pattern of its own. Known indices give the true one; otherwise the rule takes
// the most entries that could occur. What their kernels take beside the result is not counted.

#include <ATen/SparseCsrTensorUtils.h>
#include <fmt/format.h>

#include "device/dispatch/shapes.h"
#include "device/rules/sparse.h"
#include "device/session.h"
#include "device/sparse_parts.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

// The host does not work out a pattern that could have more entries than this.
constexpr double kMostEntries = 1 << 26;

void record_uncounted(Call& call, const std::vector<at::Tensor>& operands, const at::Tensor& result) {
  Kernel kernel{.name = "sparse_" + call.name(), .work = {.kind = KernelKind::sorting}};
  for (const at::Tensor& operand : operands) std::ranges::copy(dense_parts(operand), std::back_inserter(kernel.reads));
  std::ranges::copy(dense_parts(result), std::back_inserter(kernel.writes));
  forget_values(kernel.writes.back(), std::nullopt);
  launch(kernel);
  call.assume(fmt::format("Uncounted: any FLOPs and scratch memory inside {} of sparse tensors.", call.name()));
}

/// A COO tensor on the host with the same entries, all 1. A dense tensor of indices is copied as it is.
at::Tensor pattern_on_host(const at::Tensor& tensor) {
  if (tensor.has_storage()) return host_copy(tensor);
  const at::Tensor coo = tensor.to_sparse();
  const at::Tensor ones = at::ones({1}).expand(coo._values().sizes());
  return at::_sparse_coo_tensor_unsafe(host_copy(coo._indices()), ones, coo.sizes(), ones.options().layout(at::kSparse))
      ._coalesced_(coo.is_coalesced());
}

struct PatternSearch {
  std::vector<at::Tensor> operands;
  at::DimVector sizes;
  double most_entries;
  std::function<at::Tensor(const std::vector<at::Tensor>&)> compute;
  /// What the host would have to do, at most.
  double most_work = most_entries;
};

/// The result as a COO tensor, off the record.
at::Tensor find_pattern(const PatternSearch& pattern) {
  const PlainDispatch plain;
  const at::Tensor& first = pattern.operands[0];
  Contents contents = pattern.most_work <= kMostEntries ? Contents::known : Contents::unknown;
  for (const at::Tensor& operand : pattern.operands) {
    auto parts = dense_parts(operand);
    if (!operand.has_storage()) parts.pop_back();
    for (const at::Tensor& indices : parts) contents = std::max(contents, computed_contents_of(indices));
  }
  const auto dims = std::ssize(pattern.sizes) - first.dense_dim();
  const auto positions = static_cast<double>(c10::multiply_integers(c10::IntArrayRef(pattern.sizes).slice(0, dims)));
  at::Tensor found;
  if (contents <= Contents::typical) {
    std::vector<at::Tensor> on_host;
    std::ranges::transform(pattern.operands, std::back_inserter(on_host), pattern_on_host);
    found = pattern.compute(on_host);
  }
  note_shape_from(contents);
  if (!found.defined())
    recorder().assume(
        "A sparse result is taken to have the most entries that its operands allow. That is the upper bound.");
  const auto count = found.defined() ? found._nnz() : std::llround(std::min(pattern.most_entries, positions));
  at::DimVector sizes = {count};
  sizes.append(pattern.sizes.begin() + dims, pattern.sizes.end());
  const at::Tensor indices = make_tensor({dims, count}, at::kLong);
  if (found.defined()) copy_values(indices, found._indices(), contents);
  return at::_sparse_coo_tensor_unsafe(indices, make_tensor(sizes, first.scalar_type()), pattern.sizes,
                                       first.options().layout(at::kSparse))
      ._coalesced_(!found.defined() || found.is_coalesced());
}

at::Tensor make_pattern(Call& call, const PatternSearch& pattern, c10::Layout layout) {
  streams().synchronize();
  at::Tensor result = find_pattern(pattern);
  if (layout != at::kSparse) {
    const PlainDispatch plain;
    result = result.to_sparse(layout);
  }
  result = result.clone();  // Only now does it take memory.
  record_uncounted(call, pattern.operands, result);
  return result;
}

double entries(const at::Tensor& sparse) { return static_cast<double>(sparse._nnz()); }

PatternSearch product_pattern(const at::Tensor& left, const at::Tensor& right) {
  TORCH_CHECK(left.dim() == 2 && right.dim() == 2 && left.size(1) == right.size(0),
              "mat1 and mat2 shapes cannot be multiplied (", left.sizes(), " and ", right.sizes(), ")");
  PatternSearch pattern{{left, right},
                        {left.size(0), right.size(1)},
                        entries(left) * std::min(entries(right), static_cast<double>(right.size(1))),
                        [](const auto& both) { return at::_sparse_sparse_matmul(both[0], both[1]); }};
  // With indices to go by, the products can be counted: each column of one meets that row of the other.
  const PlainDispatch plain;
  const at::Tensor columns = left.to_sparse()._indices()[1];
  const at::Tensor rows = right.to_sparse()._indices()[0];
  if (std::max(computed_contents_of(columns), computed_contents_of(rows)) <= Contents::typical) {
    const auto counts = [&](const at::Tensor& indices) { return values_of(indices).bincount({}, right.size(0)); };
    pattern.most_work = pattern.most_entries = (counts(columns) * counts(rows)).sum().item<double>();
  }
  return pattern;
}

void multiply_sparse_by_sparse(Call& call) {
  call.result(make_pattern(call, product_pattern(call.tensor("self"), call.tensor("other")), at::kSparse));
}

void select_entries(Call& call) {
  const at::Tensor self = call.tensor("self");
  const at::Tensor index = call.tensor("index");
  const std::int64_t dim = c10::maybe_wrap_dim(call.integer("dim"), self.dim());
  at::DimVector sizes(self.sizes());
  sizes[dim] = index.numel();
  if (dim >= self.sparse_dim()) {
    const at::Tensor values = self._values().index_select(dim - self.sparse_dim() + 1, index);
    call.result(at::_sparse_coo_tensor_unsafe(self._indices(), values, sizes, self.options()));
    return;
  }
  const auto select = [dim](const auto& both) { return both[0].index_select(dim, both[1]); };
  call.result(
      make_pattern(call, {{self, index}, sizes, entries(self) * elements(index), select, entries(self)}, at::kSparse));
}

void reduce_compressed(Call& call) {
  const at::Tensor self = call.tensor("self");
  const std::vector<std::int64_t> dims = call.integers("dim");
  TORCH_CHECK(self.dim() == 2 && call.flag("keepdim"),
              "reduction operations on CSR tensors with keepdim=False is unsupported");
  at::DimVector sizes = dims.empty() ? at::DimVector{1, 1} : at::DimVector(self.sizes());
  for (const std::int64_t dim : dims) sizes[c10::maybe_wrap_dim(dim, 2)] = 1;
  const auto reduce = [dims](const auto& only) {
    return at::_sparse_csr_sum(only[0].to_sparse_csr(), dims, /*keepdim=*/true).to_sparse();
  };
  call.result(make_pattern(call, {{self}, sizes, entries(self), reduce}, self.layout()));
}

/// Softmax and the gradient of a sum have a value for each entry of their coalesced input.
void keep_pattern(Call& call) {
  const at::Tensor input = call.tensor("output|self").coalesce();
  const at::Tensor values = at::empty(input._values().sizes(), input._values().options());
  const at::Tensor result =
      at::_sparse_coo_tensor_unsafe(input._indices().clone(), values, input.sizes(), input.options())._coalesced_(true);
  record_uncounted(call, {input}, result);
  call.result(result);
}

}  // namespace

void combine_compressed(Call& call, const at::Tensor& left, const at::Tensor& right, const at::Tensor& result) {
  TORCH_CHECK(!left.has_storage() && !right.has_storage(), call.name(),
              ": a sparse result needs both matrices to be sparse");
  const auto add = [](const auto& both) { return (both[0] + both[1]).coalesce(); };
  const PatternSearch pattern =
      call.name() == "add"
          ? PatternSearch{{left, right}, at::DimVector(left.sizes()), entries(left) + entries(right), add}
          : product_pattern(left, right);
  const auto parts = dense_parts(make_pattern(call, pattern, result.layout()));
  at::sparse_csr::get_sparse_csr_impl(result)->set_member_tensors(parts[0], parts[1], parts[2], pattern.sizes);
}

void add_sparse_pattern_rules(RuleTable& coo, RuleTable& compressed) {
  coo.add({"_sparse_sparse_matmul"}, {.run = multiply_sparse_by_sparse});
  coo.add({"index_select"}, {.run = select_entries});
  coo.add({"_sparse_softmax", "_sparse_log_softmax", "_sparse_softmax_backward_data",
           "_sparse_log_softmax_backward_data", "_sparse_sum_backward"},
          {.run = keep_pattern});
  compressed.add({"_sparse_csr_sum", "_sparse_csr_prod"}, {.run = reduce_compressed});
}

}  // namespace dryfit::device
