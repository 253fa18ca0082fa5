// Reductions, scans and softmax.

#include <ATen/TensorIterator.h>
#include <ATen/WrapDimUtilsMulti.h>

#include <bit>
#include <span>

#include "device/dispatch/operation.h"
#include "device/dispatch/shapes.h"
#include "device/memory/storage.h"
#include "device/rules/rules.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

using DimMask = std::bitset<at::dim_bitset_size>;

DimMask reduced_dims(const Call& call) {
  const std::int64_t rank = call.tensor("self").dim();
  const c10::IValue& dims = call.named("dim");
  if (dims.isInt()) return DimMask().set(c10::maybe_wrap_dim(dims.toInt(), rank));
  if (dims.isNone() || dims.toListRef().empty()) return DimMask().set();
  return at::dim_list_to_bitset(dims.toIntVector(), rank);
}

/// A reduction as its kernel sees it, once dimensions that are adjacent in memory have been merged.
struct Layout {
  std::int64_t outputs = 1;
  std::int64_t inputs = 1;  ///< Per output.
  bool inner = true;        ///< Neighbours in memory are reduced together.
  bool unit_stride = false;
  std::size_t reduced_runs = 0;
  std::int64_t output_vector = 1;  ///< How many outputs one thread can write at once.
};

struct Run {
  std::int64_t stride;
  std::int64_t size;
};
using Runs = c10::SmallVector<Run, 6>;

Runs merged(const Runs& dims) {
  Runs runs;
  for (const Run& dim : dims) {
    if (!runs.empty() && runs.back().stride * runs.back().size == dim.stride) {
      runs.back().size *= dim.size;
    } else {
      runs.push_back(dim);
    }
  }
  return runs;
}

// As in TensorIterator, the kept dimensions follow the contiguous output, and the reduced ones follow the input's
// strides unless one is broadcast.
Layout layout_of(const at::Tensor& input, const DimMask& is_reduced) {
  Runs reduced;
  Runs kept;
  Layout layout;
  for (std::int64_t dim = input.dim() - 1; dim >= 0; --dim) {
    if (input.size(dim) == 1) continue;
    (is_reduced[dim] ? reduced : kept).push_back({input.stride(dim), input.size(dim)});
    (is_reduced[dim] ? layout.inputs : layout.outputs) *= input.size(dim);
  }
  if (reduced.empty()) return layout;
  if (std::ranges::count(reduced, 0, &Run::stride) == 0) std::ranges::sort(reduced, {}, &Run::stride);
  reduced = merged(reduced);
  kept = merged(kept);
  layout.reduced_runs = reduced.size();
  layout.inner = kept.empty() || reduced[0].stride < kept[0].stride;
  layout.unit_stride = (layout.inner ? reduced : kept)[0].stride == 1;
  if (layout.inner || !layout.unit_stride) return layout;
  std::int64_t alignment = 4 | kept[0].size | input.storage_offset();
  for (const Run& run : reduced) alignment |= run.stride;
  for (const Run& run : std::span(kept).subspan(1)) alignment |= run.stride;
  layout.output_vector = std::int64_t{1} << std::countr_zero(static_cast<std::uint64_t>(alignment));
  return layout;
}

std::int64_t power_of_two_below(std::int64_t value, std::int64_t most) {
  return std::min(
      static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(std::max<std::int64_t>(value, 1)))), most);
}

// When several thread blocks share an output, they meet in a staging buffer. For a column sum, which every bias
// gradient is, that buffer can exceed 100 MiB.
void stage_partial_results(Call& call, const at::Tensor& input, std::int64_t partial_bytes, std::int64_t input_vector) {
  constexpr std::int64_t kThreads = 512;
  constexpr std::int64_t kWarp = 32;
  constexpr std::int64_t kFewestPerThread = 16;
  constexpr std::int64_t kMostPerThread = 256;
  if (input.numel() < kMostPerThread) return;
  Layout layout = layout_of(input, reduced_dims(call));
  // A kernel indexes with 32 bits, so a larger input is reduced in halves.
  for (std::int64_t bytes = input.numel() * input.element_size(); bytes > std::numeric_limits<std::int32_t>::max();
       bytes /= 2) {
    std::int64_t& outer = layout.inner && layout.outputs > 1 ? layout.outputs : layout.inputs;
    outer = ceil_div(outer, 2);
  }
  std::int64_t along = layout.inner ? layout.inputs : layout.outputs / layout.output_vector;
  if (layout.inner && layout.unit_stride && layout.reduced_runs == 1 && along >= 128) along /= input_vector;
  const std::int64_t threads = kThreads / layout.output_vector;
  const std::int64_t widest = power_of_two_below(along, threads);
  const std::int64_t height =
      power_of_two_below(layout.inner ? layout.outputs : layout.inputs, threads / std::min(widest, kWarp));
  const std::int64_t width = std::min(widest, threads / height);
  const std::int64_t per_thread = ceil_div(layout.inputs, (layout.inner ? width : 1) * height);
  const std::int64_t blocks = layout.inner ? layout.outputs : ceil_div(along, width);
  const std::int64_t resident_blocks =
      call.gpu().multiprocessors * (call.gpu().threads_per_multiprocessor / (width * height));
  if (per_thread < kMostPerThread || blocks > resident_blocks) return;
  const std::int64_t sharing =
      std::max(std::min(ceil_div(resident_blocks, blocks), ceil_div(per_thread, kFewestPerThread)),
               ceil_div(per_thread, kMostPerThread));
  if (sharing == 1) return;
  call.scratch(partial_bytes * layout.outputs * sharing * (layout.inner ? 1 : width * layout.output_vector));
  call.scratch(4 * blocks);
}

void plain_outputs(Call& call, std::size_t count, c10::ScalarType dtype) {
  const at::Tensor input = call.tensor("self");
  const DimMask reduced = reduced_dims(call);
  const bool keeps = call.named("keepdim").toOptional<bool>().value_or(false);
  at::DimVector sizes;
  for (std::int64_t dim = 0; dim < input.dim(); ++dim) {
    if (!reduced[dim] || keeps) sizes.push_back(reduced[dim] ? 1 : input.size(dim));
  }
  for (std::size_t index = 0; index < count; ++index) call.output(sizes, dtype);
}

void accumulate(Call& call) {
  call.infer();
  const at::Tensor given = call.tensor("self");
  const c10::ScalarType dtype = call.result_tensor(0).scalar_type();
  const bool converts_as_it_reads = (is_half(given.scalar_type()) && dtype == at::kFloat) || given.is_complex();
  const at::Tensor input = converts_as_it_reads ? given : given.to(dtype);
  stage_partial_results(call, input, static_cast<std::int64_t>(c10::elementSize(accumulator(dtype))),
                        is_half(dtype) && call.name() == "sum" ? 8 : 4);
  // A count of unknown flags is taken as all of them, like `nonzero`, unless they are flags of trouble.
  const bool counts = given.scalar_type() == at::kBool ||
                      (call.name() == "sum" && storage_of(given) != nullptr && storage_of(given)->guess == 1.0);
  if (counts && contents_of(given) != Contents::guessed) {
    call.guess(storage_of(given)->guess.value_or(1) * elements(given) / std::max(elements(call.result_tensor(0)), 1.0));
  }
}

// `any` looks for rare trouble and `all` checks that things are well; in ordinary training, they are. But `any` of each
// row makes a mask, such as of the rows that are not padding, and that must not come out empty.
void test(Call& call) {
  call.infer();
  stage_partial_results(call, call.tensor("self"), 1, 4);
  if (contents_of(call.tensor("self")) == Contents::guessed) return;
  if (call.name() == "all") {
    call.guess(1);
  } else if (call.result_tensor(0).dim() == 0 || storage_of(call.tensor("self"))->guess == 0.0) {
    call.guess(0);
  }
}

constexpr std::int64_t kValueWithIndexBytes = 16;

void find_position(Call& call) {
  call.infer();
  const at::Tensor input = call.tensor("self");
  stage_partial_results(call, input, kValueWithIndexBytes, 4);
  // The middle is a valid index, and unlikely to be a special token that would end generation early.
  const std::int64_t choices = input.numel() / std::max<std::int64_t>(call.result_tensor(0).numel(), 1);
  if (call.name().starts_with("arg")) call.guess(std::floor(static_cast<double>(choices) / 2));
}

void extreme_of_all(Call& call) {
  TORCH_CHECK(call.tensor("self").numel() > 0, call.name(),
              "(): Expected reduction dim to be specified for input.numel() == 0. Specify the reduction dim with the "
              "'dim' argument.");
  call.output({}, call.tensor("self").scalar_type());
  stage_partial_results(call, call.contiguous("self"), std::max<std::int64_t>(call.tensor("self").element_size(), 4),
                        4);
}

void both_extremes(Call& call) {
  call.infer();
  stage_partial_results(call, call.tensor("self"), 2 * call.tensor("self").element_size(), 4);
}

void count_nonzero(Call& call) {
  call.result(call.tensor("self").ne(0).sum(call.integers("dim")));
  call.decomposed();
}

void spread(Call& call) {
  const at::Tensor input = call.tensor("self");
  TORCH_CHECK(input.is_floating_point() || input.is_complex(),
              "std and var only support floating point and complex dtypes");
  plain_outputs(call, 1, c10::toRealValueType(input.scalar_type()));
  if (call.name().ends_with("_mean")) plain_outputs(call, 1, input.scalar_type());
  stage_partial_results(call, input, kValueWithIndexBytes, 2);
}

void scan(Call& call) {
  call.infer();
  const at::Tensor input = call.tensor("self").to(call.result_tensor(0).scalar_type()).contiguous();
}

// Over any other dimension, each thread has a column of its own.
void describe_softmax(Call& call, bool backward) {
  const std::int64_t rank = std::max<std::int64_t>(call.result_tensor(0).dim(), 1);
  if (c10::maybe_wrap_dim(call.integer("dim"), rank) == rank - 1) call.work().form = KernelForm::softmax;
  call.work().backward = backward;
}

void softmax(Call& call) {
  const c10::ScalarType dtype = call.tensor("self").scalar_type();
  TORCH_CHECK(c10::isFloatingType(dtype), "\"host_softmax\" not implemented for '", dtype, "'");
  call.infer();
  const at::Tensor input = call.tensor("self").contiguous();
  describe_softmax(call, /*backward=*/false);
}

void log_softmax_backward(Call& call) {
  call.infer();
  const at::Tensor gradient = call.tensor("grad_output").contiguous();
  const at::Tensor output = call.tensor("output").contiguous();
  describe_softmax(call, /*backward=*/true);
}

void softmax_backward(Call& call) {
  call.infer();
  const at::Tensor product = call.tensor("grad_output") * call.tensor("output");
  const at::Tensor dense_product = product.contiguous();
  describe_softmax(call, /*backward=*/true);
}

}  // namespace

void add_reduction_rules(RuleTable& table) {
  constexpr KernelKind kReduction = KernelKind::reduction;
  table.add({"sum", "nansum", "mean", "prod", "norm", "linalg_vector_norm", "amax", "amin"},
            {.run = accumulate, .kind = kReduction});
  table.add({"any", "all"}, {.run = test, .kind = kReduction});
  table.add({"argmax", "argmin", "max.dim", "min.dim", "max.dim_max", "min.dim_min"},
            {.run = find_position, .kind = kReduction});
  table.add({"max.default", "min.default", "max.unary_out", "min.unary_out"},
            {.run = extreme_of_all, .kind = kReduction});
  table.add({"aminmax"}, {.run = both_extremes, .kind = kReduction});
  table.add({"count_nonzero.dim_IntList"}, {.run = count_nonzero});
  table.add({"var", "std", "var_mean", "std_mean"}, {.run = spread, .kind = kReduction});
  table.add({"cumsum", "cumprod"}, {.run = scan, .kind = kReduction});
  table.add({"_softmax", "_log_softmax"}, {.run = softmax, .kind = KernelKind::normalization});
  table.add({"_log_softmax_backward_data"}, {.run = log_softmax_backward, .kind = KernelKind::normalization});
  table.add({"_softmax_backward_data"}, {.run = softmax_backward, .kind = KernelKind::normalization});
}

}  // namespace dryfit::device
