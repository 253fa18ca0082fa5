// Sorting, selecting and sampling.

#include "device/rules/rules.h"
#include "device/session.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

constexpr std::int64_t kLongestSortedInPlace = 4096;

/// Each element's number, counted along `dim` first.
at::Tensor turns_along(c10::IntArrayRef sizes, std::int64_t dim) {
  if (sizes.empty()) return at::zeros({}, at::kLong);
  at::DimVector dim_last(sizes);
  std::swap(dim_last[dim], dim_last.back());
  return at::arange(c10::multiply_integers(sizes)).view(dim_last).transpose(dim, -1);
}

// Entry 0 is often one that is never chosen, such as padding or the frequency 0. So choices start in the middle.

/// Positions along `dim` for a result shaped like `sizes`, dealt in turn: 3 4, 5 6, ..., wrapping at `choices`.
at::Tensor dealt_in_turn(c10::IntArrayRef sizes, std::int64_t dim, std::int64_t choices) {
  const std::int64_t first = sizes.empty() ? 0 : (choices - sizes[dim] + 1) / 2;
  return (turns_along(sizes, dim) + first).remainder(std::max<std::int64_t>(choices, 1));
}

/// A permutation along `dim` for each row: 1 2 0, 2 0 1, and so on.
at::Tensor rotated_by_row(c10::IntArrayRef sizes, std::int64_t dim) {
  const std::int64_t length = sizes.empty() ? 1 : std::max<std::int64_t>(sizes[dim], 1);
  const at::Tensor turns = turns_along(sizes, dim);
  return (turns + turns.floor_divide(length) + (length / 2)).remainder(length);
}

void take_sort_buffers(Call& call, const at::Tensor& input, std::int64_t dim) {
  const std::int64_t length = input.dim() == 0 ? 1 : input.size(dim);
  const std::int64_t count = input.numel();
  const std::int64_t key = input.element_size();
  if (length <= kLongestSortedInPlace) {
    call.scratch(8 * length);
    return;
  }
  if (input.stride(dim) != 1 || !input.is_non_overlapping_and_dense()) {
    for (const std::int64_t bytes : {key, key, std::int64_t{8}}) call.scratch(bytes * count);
  }
  const std::int64_t rows = count / length;
  if (rows == 1 || length >= 1'000'000) {
    call.scratch(8 * length);
    call.scratch(radix_sort_bytes(length, key, 8));
  } else if (rows < 128) {
    for (const std::int64_t bytes : {std::int64_t{8}, std::int64_t{8}, key}) call.scratch(bytes * count);
    call.scratch(radix_sort_bytes(count, key, 8));
  } else {
    call.scratch(8 * count);
    call.scratch(((key + 8) * count) + 255);
  }
  call.work().launches = 8;
}

void sort(Call& call) {
  call.infer();
  const at::Tensor input = call.tensor("self");
  const std::int64_t dim = c10::maybe_wrap_dim(call.integer("dim"), input.dim());
  take_sort_buffers(call, input, dim);
  call.typical(1, [input, dim] { return rotated_by_row(input.sizes(), dim); });
  if (!has_usable_values(input))
    call.assume("sort starts each row one entry later than the last, so routed tokens spread evenly over experts.");
}

// The median of a whole tensor is read from a sorted copy.
void median_of_all(Call& call) {
  const at::Tensor input = call.tensor("self");
  call.output({}, input.scalar_type());
  call.scratch(input.numel() * input.element_size());
  call.scratch(input.numel() * 8);
  take_sort_buffers(call, input.flatten(), 0);
}

// Few candidates are compared with every element. Against many, both are sorted.
void is_in(Call& call) {
  call.infer();
  const std::int64_t count = call.tensor("elements").numel();
  const std::int64_t candidates = call.tensor("test_elements").numel();
  if (static_cast<double>(candidates) < 10 * std::pow(static_cast<double>(count), 0.145)) {
    call.scratch(count * candidates);
    call.scratch(count);
  } else {
    call.assume("Uncounted: the buffers in which isin sorts its arguments.");
  }
}

// Choosing in turn spreads a mixture's tokens evenly over its experts, which keeps their total right.
void top_k(Call& call) {
  call.infer();
  const at::Tensor input = call.tensor("self");
  const at::Tensor values = call.result_tensor(0);
  const std::int64_t dim = c10::maybe_wrap_dim(call.integer("dim"), input.dim());
  const std::int64_t length = input.dim() == 0 ? 1 : input.size(dim);
  const at::Tensor dense = input.contiguous();
  const std::int64_t rows = input.numel() / std::max<std::int64_t>(length, 1);
  // Long rows are searched by several thread blocks, each with a histogram of 256 counts.
  constexpr std::int64_t kElementsPerBlock = 16384;
  if (length >= (rows <= 20 ? 20000 : 5000)) {
    call.scratch(1024 * rows);
    call.scratch(512 * rows * ceil_div(length, kElementsPerBlock));
  }
  if (call.flag("sorted") && call.integer("k") > kLongestSortedInPlace) {
    call.scratch(values.numel() * (values.element_size() + 8));
    take_sort_buffers(call, values, dim);
  }
  call.typical(1, [values, dim, length] { return dealt_in_turn(values.sizes(), dim, length); });
  if (!has_usable_values(input))
    call.assume("topk picks its entries in turn, so routed tokens spread evenly over experts.");
}

void random_permutation(Call& call) {
  const std::int64_t count = call.integer("n");
  TORCH_CHECK(count >= 0, "n must be non-negative, got", count);
  call.output({count}, call.tensor("out").scalar_type());
  for (int buffer = 0; buffer < 3; ++buffer) call.scratch(8 * count);
  if (count > 0) call.scratch(radix_sort_bytes(count, 8, 8));
}

void multinomial(Call& call) {
  const at::Tensor weights = call.tensor("self");
  TORCH_CHECK(weights.dim() == 1 || weights.dim() == 2, "prob_dist must be 1 or 2 dim");
  TORCH_CHECK(
      call.integer("num_samples") > 0 && (call.flag("replacement") || call.integer("num_samples") <= weights.size(-1)),
      "cannot sample n_sample <= 0, or n_sample > prob_dist.size(-1) samples without replacement");
  at::DimVector sizes(weights.sizes());
  sizes.back() = call.integer("num_samples");
  call.output(sizes, at::kLong);
  call.scratch(static_cast<std::int64_t>(weights.nbytes()));
  call.guess(std::floor(static_cast<double>(weights.size(-1)) / 2));
}

void histogram(Call& call) {
  TORCH_CHECK(call.integer("bins") > 0, "bins must be > 0");
  call.output({call.integer("bins")}, call.tensor("self").scalar_type());
}

void search(Call& call, const c10::IValue& values) {
  const c10::ScalarType dtype = call.flag("out_int32") ? at::kInt : at::kLong;
  call.output(values.isTensor() ? values.toTensor().sizes() : c10::IntArrayRef(), dtype);
}

}  // namespace

void add_sorting_rules(RuleTable& table) {
  constexpr KernelKind kKind = KernelKind::sorting;
  table.add({"sort"}, {.run = sort, .kind = kKind});
  table.add({"median.default"}, {.run = median_of_all, .kind = kKind});
  table.add({"isin.Tensor_Tensor", "isin.Tensor_Tensor_out"}, {.run = is_in});
  table.add({"topk"}, {.run = top_k, .kind = kKind});
  table.add({"randperm"}, {.run = random_permutation, .kind = kKind});
  table.add({"multinomial"}, {.run = multinomial, .kind = kKind});
  table.add({"histc"}, {.run = histogram, .kind = KernelKind::reduction});
  table.add({"searchsorted", "bucketize"},
            {.run = [](Call& call) { search(call, call.named("self")); }, .kind = KernelKind::indexing});
}

}  // namespace dryfit::device
