// Gathering and scattering by index.

#include <ATen/native/IndexingUtils.h>

#include "device/dispatch/shapes.h"
#include "device/rules/rules.h"
#include "device/session.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

using Indices = c10::List<std::optional<at::Tensor>>;

// A gather touches only the elements that it returns, however large the table is.
void count_gathered(Call& call, const at::Tensor& moved) {
  call.work().bytes_moved = 2 * static_cast<double>(moved.nbytes());
}

void check_index_type(const Call& call, const at::Tensor& index) {
  TORCH_CHECK(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt, call.name(),
              "(): Expected dtype int32 or int64 for index");
}

// On a real GPU this is a device-side assertion. The usual cause is a sequence longer than a table of positions.
void check_in_range(const at::Tensor& index, std::int64_t size) {
  if (index.numel() == 0 || !is_known_now(index)) return;
  const PlainDispatch plain;
  const auto largest = values_of(index).max().item<std::int64_t>();
  TORCH_CHECK_INDEX(largest < size, "index ", largest, " is out of range for a table of ", size,
                    " rows. If these are positions, shorten the sequence.");
}

/// Turns masks into positions and moves every index to the GPU as int64, as the kernels do.
Indices prepare_indices(Call& call) {
  const at::Tensor self = call.tensor("self");
  TORCH_CHECK(self.is_cuda(), "indices should be either on cpu or on the same device as the indexed tensor (cpu)");
  const Indices given = call.argument("indices").toOptionalTensorList();
  TORCH_CHECK_INDEX(std::ssize(given) <= self.dim(), "too many indices for tensor of dimension ", self.dim(), " (got ",
                    given.size(), ")");
  at::native::checkIndexTensorTypes(given, /*allow_int=*/true);
  Indices prepared;
  for (const at::Tensor& index : at::native::expandTensors(self, given)) {
    prepared.push_back(index.defined() ? std::optional(index.to(cuda_device(), at::kLong)) : std::nullopt);
  }
  call.replace("indices", prepared);
  return prepared;
}

void index(Call& call) {
  prepare_indices(call);
  call.infer();
  count_gathered(call, call.result_tensor(0));
}

// `x[mask] = number` needs no positions.
bool try_masked_fill(Call& call) {
  const std::vector<at::Tensor> indices = call.tensors("indices");
  const at::Tensor self = call.tensor("self");
  const at::Tensor value = call.tensor("values");
  if (call.flag("accumulate") || !value.is_cpu() || value.numel() != 1 || indices.size() != 1) return false;
  at::Tensor mask = indices[0];
  if (!mask.defined() || !mask.is_cuda() || mask.scalar_type() != at::kBool || mask.dim() > self.dim()) return false;
  if (mask.sizes() != self.sizes().slice(0, mask.dim())) return false;
  while (mask.dim() < self.dim()) mask = mask.unsqueeze(-1);
  self.masked_fill_(mask, value.item());
  call.decomposed();
  return true;
}

void index_put(Call& call) {
  if (try_masked_fill(call)) return;
  const at::Tensor self = call.tensor("self");
  const at::Tensor values = call.tensor("values");
  const Indices indices = prepare_indices(call);
  TORCH_CHECK(values.is_cuda() || values.numel() == 1,
              "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!");
  TORCH_CHECK(self.scalar_type() == values.scalar_type(),
              "Index put requires the source and destination dtypes match, got ", self.scalar_type(),
              " for the destination and ", values.scalar_type(), " for the source.");
  const at::Tensor selected = [&] {
    const PlainDispatch plain;
    return at::index(make_tensor(self.sizes(), self.scalar_type()), indices);
  }();
  TORCH_CHECK(at::is_expandable_to(values.sizes(), selected.sizes()), "shape mismatch: value tensor of shape ",
              values.sizes(), " cannot be broadcast to indexing result of shape ", selected.sizes());
  count_gathered(call, selected);
  if (!call.flag("accumulate") && !at::globalContext().deterministicAlgorithms()) return;
  // To add up repeated positions, the kernel sorts them.
  at::DimVector positions;
  for (const at::Tensor& each : call.tensors("indices")) {
    if (each.defined()) positions = at::infer_size_dimvector(positions, each.sizes());
  }
  const std::int64_t count = c10::multiply_integers(positions);
  const at::Tensor dense_self = self.contiguous();
  call.scratch(8 * count);
  if (values.numel() != selected.numel() || !values.is_contiguous())
    call.scratch(static_cast<std::int64_t>(selected.nbytes()));
  for (int buffer = 0; buffer < 3; ++buffer) call.scratch(8 * count);
  if (count > 0) call.scratch(radix_sort_bytes(count, 8, 8));
  call.work().launches = 8;
}

void index_select(Call& call) {
  const at::Tensor self = call.tensor("self");
  const at::Tensor index = call.tensor("index");
  const std::int64_t dim = c10::maybe_wrap_dim(call.integer("dim"), self.dim());
  TORCH_CHECK_INDEX(index.dim() <= 1, "index_select(): Index is supposed to be a vector");
  check_index_type(call, index);
  if (self.dim() > 0) check_in_range(index, self.size(dim));
  at::DimVector sizes(self.sizes());
  if (self.dim() > 0) sizes[dim] = index.numel();
  count_gathered(call, call.output(sizes, self.scalar_type()));
}

void gather(Call& call) {
  call.infer();
  count_gathered(call, call.result_tensor(0));
}

// A mean also counts how many values reach each element, in a tensor as large as the result.
void count_for_mean(Call& call) {
  const bool by_element = call.name().starts_with("scatter");
  const std::int64_t dim = call.integer("dim");
  const at::Tensor early_ones = by_element ? at::ones_like(call.tensor("src")) : at::Tensor();
  const at::Tensor counts = at::zeros_like(call.result_tensor(0));
  by_element ? counts.scatter_add_(dim, call.tensor("index"), early_ones)
             : counts.index_add_(dim, call.tensor("index"), at::ones_like(call.tensor("source")));
  counts.masked_fill_(counts.eq(0), 1);
}

void scatter(Call& call) {
  call.infer();
  if (const c10::IValue& reduce = call.named("reduce"); reduce.isString() && reduce.toStringView() == "mean")
    count_for_mean(call);
  if (at::globalContext().deterministicAlgorithms()) {
    call.assume(fmt::format("Uncounted: the buffers in which a deterministic {} sorts its indices.", call.name()));
  }
}

void index_fill(Call& call) {
  c10::maybe_wrap_dim(call.integer("dim"), call.tensor("self").dim());
  TORCH_CHECK_INDEX(call.tensor("index").scalar_type() == at::kLong, "index_fill_(): Expected dtype int64 for index.");
}

void masked_scatter(Call& call) {
  TORCH_CHECK(call.tensor("self").scalar_type() == call.tensor("source").scalar_type(),
              "masked_scatter_: expected self and source to have "
              "same dtypes but got ",
              call.tensor("self").scalar_type(), " and ", call.tensor("source").scalar_type());
  const at::Tensor mask = call.tensor("mask").expand(call.tensor("self").sizes()).contiguous();
  call.scratch(8 * mask.numel());
}

void unfold_backward(Call& call) { call.output(call.integers("input_sizes"), call.tensor("grad_in").scalar_type()); }

}  // namespace

void add_indexing_rules(RuleTable& table) {
  constexpr KernelKind kKind = KernelKind::indexing;
  table.add({"index.Tensor", "index.Tensor_out"}, {.run = index, .kind = kKind, .mixes_devices = true});
  table.add({"_index_put_impl_"}, {.run = index_put, .kind = kKind, .mixes_devices = true});
  table.add({"index_select"}, {.run = index_select, .kind = kKind});
  table.add({"gather"}, {.run = gather, .kind = kKind});
  table.add({"scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_reduce"},
            {.run = scatter, .kind = kKind});
  table.add({"index_fill_"}, {.run = index_fill, .kind = kKind});
  table.add({"masked_scatter_"}, {.run = masked_scatter, .kind = kKind});
  table.add({"unfold_backward"}, {.run = unfold_backward, .kind = kKind});
}

}  // namespace dryfit::device
