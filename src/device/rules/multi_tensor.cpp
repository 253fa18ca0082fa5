// The foreach and fused operations that optimizers run on lists of tensors.

#include "compat/behaviour.h"
#include "device/dispatch/operation.h"
#include "device/rules/rules.h"
#include "device/session.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

constexpr std::int64_t kChunkElements = 65536;

std::int64_t chunks_in(const std::vector<at::Tensor>& tensors) {
  std::int64_t chunks = 0;
  for (const at::Tensor& tensor : tensors) chunks += ceil_div(tensor.numel(), kChunkElements);
  return chunks;
}

// One launch takes a limited number of chunks and of tensors.
void count_launches(Call& call, const std::vector<at::Tensor>& tensors) {
  constexpr std::int64_t kChunksPerLaunch = 320;
  constexpr std::int64_t kTensorsPerLaunch = 64;
  call.work().launches =
      std::max(ceil_div(chunks_in(tensors), kChunksPerLaunch), ceil_div(std::ssize(tensors), kTensorsPerLaunch));
}

bool same_layout(const at::Tensor& left, const at::Tensor& right) {
  if (left.sizes() != right.sizes()) return false;
  for (std::int64_t dim = 0; dim < left.dim(); ++dim) {
    if (left.size(dim) != 1 && left.stride(dim) != right.stride(dim)) return false;
  }
  return true;
}

// One kernel serves a list only if its tensors are dense, alike and need no promotion. Otherwise torch loops.
bool takes_one_kernel(const Call& call, const std::vector<at::Tensor>& first) {
  const bool converts = call.name() == "_foreach_copy_";
  for (const c10::IValue& argument : call.arguments()) {
    if (argument.isComplexDouble()) return false;
    if (!argument.isTensorList()) continue;
    const c10::ArrayRef<c10::IValue> list = argument.toListRef();
    if (list.size() != first.size()) return false;
    for (std::size_t position = 0; position < list.size(); ++position) {
      const at::Tensor& tensor = list[position].toTensor();
      const c10::ScalarType wanted = (converts ? list[0].toTensor() : first[0]).scalar_type();
      if (!tensor.is_cuda() || tensor.device() != first[0].device() || !tensor.is_floating_point() ||
          tensor.scalar_type() != wanted || !tensor.is_non_overlapping_and_dense() ||
          !same_layout(tensor, first[position])) {
        return false;
      }
    }
  }
  return true;
}

void take_partial_results(Call& call, const std::vector<at::Tensor>& tensors) {
  if (compat::kForeachPacksChunks) {
    call.scratch(8 * (std::ssize(tensors) + 1));
    call.scratch(4 * chunks_in(tensors));
  } else {
    call.scratch(4 * std::ssize(tensors) * chunks_in({*std::ranges::max_element(tensors, {}, &at::Tensor::numel)}));
  }
}

void for_each(Call& call) {
  const std::vector<at::Tensor> tensors = call.tensors(call.argument("self").isTensorList() ? "self" : "exponent");
  if (tensors.empty() || call.name() == "_foreach_mm" || !takes_one_kernel(call, tensors)) {
    decompose(call);
    return;
  }
  count_launches(call, tensors);
  if (call.name().ends_with('_')) return;
  const bool reduces =
      call.name() == "_foreach_norm" || call.name() == "_foreach_max" || call.name() == "_foreach_powsum";
  if (reduces) take_partial_results(call, tensors);
  const c10::ScalarType dtype = call.named("dtype").toOptional<c10::ScalarType>().value_or(tensors[0].scalar_type());
  c10::List<at::Tensor> results;
  results.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    results.push_back(reduces ? make_tensor({}, dtype) : make_tensor(tensor.sizes(), tensor.strides(), dtype));
  }
  call.result(results);
}

void fused_update(Call& call) {
  const std::vector<at::Tensor> parameters = call.tensors("self");
  const std::vector<at::Tensor> gradients = call.tensors("grads");
  TORCH_CHECK(std::ranges::equal(parameters, gradients,
                                 [](const at::Tensor& left, const at::Tensor& right) {
                                   return left.scalar_type() == right.scalar_type() && same_layout(left, right);
                                 }),
              "params, grads and optimizer state must have same dtype, device, and layout");
  count_launches(call, parameters);
}

void unscale_gradients(Call& call) {
  const std::vector<at::Tensor> gradients = call.tensors("self");
  for (const at::Tensor& gradient : gradients) {
    TORCH_CHECK(gradient.scalar_type() != at::kBFloat16,
                "\"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'");
    forget_values(gradient, std::nullopt);
  }
  count_launches(call, gradients);
  call.keep_values();
  recorder().assume_throughout("The gradient scaler finds no overflow, so no update is skipped.",
                               "no overflow in the gradient scaler");
}

void concatenate_chunks(Call& call) {
  const std::int64_t chunks = call.integer("num_chunks");
  const std::vector<at::Tensor> tensors = call.tensors("tensors");
  TORCH_CHECK(chunks >= 1 && !tensors.empty(),
              "_chunk_cat expects positive num_chunks and a non-empty input tensor list");
  const std::int64_t dim = c10::maybe_wrap_dim(call.integer("dim"), tensors[0].dim());
  std::int64_t width = 0;
  for (const at::Tensor& tensor : tensors) {
    width += ceil_div(tensor.size(dim), chunks) * c10::multiply_integers(tensor.sizes().slice(dim + 1));
  }
  at::DimVector sizes(tensors[0].sizes().slice(0, dim));
  sizes.append({chunks, width});
  call.output(sizes, tensors[0].scalar_type());
}

void split_into(Call& call) {
  const std::vector<at::Tensor> parts =
      call.tensor("self").split_with_sizes(call.integers("split_sizes"), call.integer("dim"));
  const std::vector<at::Tensor> outs = call.tensors("out");
  const auto same_sizes = [](const at::Tensor& part, const at::Tensor& out) { return part.sizes() == out.sizes(); };
  if (!std::ranges::equal(parts, outs, same_sizes)) decompose(call);
}

}  // namespace

Rule foreach_rule() {
  return {.run = for_each, .kind = KernelKind::multi_tensor, .mixes_devices = true, .checked = true};
}

void add_multi_tensor_rules(RuleTable& table) {
  constexpr KernelKind kKind = KernelKind::multi_tensor;
  table.add({"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}, {.run = fused_update, .kind = kKind});
  table.add({"_amp_foreach_non_finite_check_and_unscale_"}, {.run = unscale_gradients, .kind = kKind});
  table.add({"_amp_update_scale_"}, {.run = [](Call& /*call*/) {}});
  table.add({"_chunk_cat"}, {.run = concatenate_chunks, .kind = kKind, .replaces_composite = true});
  // FSDP2's other operations are Python, and run. These two have CUDA kernels, which only fill their arguments.
  table.add({"fsdp::chunk_cat_mixed_dtype", "fsdp::_all_gather_copy_out_"},
            {.run = [](Call& /*call*/) {}, .kind = kKind});
  table.add({"split_with_sizes_copy.out"}, {.run = split_into, .kind = kKind, .replaces_composite = true});
}

}  // namespace dryfit::device
