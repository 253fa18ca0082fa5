// Operations whose results' shapes depend on values. Known values give the true shape; otherwise the rule takes the
// largest that could occur, and the verdict is in doubt.

#include "device/dispatch/operation.h"
#include "device/dispatch/shapes.h"
#include "device/rules/rules.h"
#include "device/session.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

/// Computes the results on the host, if every input has values to go by. The host always waits for the shape.
bool try_from_values(Call& call) {
  streams().synchronize();
  Invocation& invocation = call.invocation();
  Contents contents = Contents::known;
  const std::size_t inputs = call.arguments().size() - invocation.operation.destinations.size();
  for (std::size_t index = 0; index < inputs; ++index) {
    for_each_tensor(call.arguments()[index],
                    [&](const at::Tensor& input) { contents = std::max(contents, computed_contents_of(input)); });
  }
  if (contents > Contents::typical) return false;
  note_shape_from(contents);
  std::vector<c10::IValue> results;
  {
    const PlainDispatch plain;
    results = host_arguments(invocation, host_copy);
    invocation.operation.handle.callBoxed(results);
  }
  for (const c10::IValue& result : results) {
    const at::Tensor& values = result.toTensor();
    const at::Tensor output =
        call.name() == "nonzero"
            ? call.output(values.sizes(), {1, std::max<std::int64_t>(values.size(0), 1)}, at::kLong)
            : call.output(values.sizes(), values.scalar_type());
    copy_values(output, values, contents);
  }
  call.keep_values();
  return true;
}

Rule from_values_or(void (*largest)(Call&), KernelKind kind = KernelKind::indexing) {
  return {.run =
              [largest](Call& call) {
                if (!try_from_values(call)) largest(call);
              },
          .kind = kind};
}

void nonzero(Call& call) {
  const at::Tensor input = call.tensor("self");
  const bool flags_trouble = storage_of(input)->guess == 0.0 && contents_of(input) == Contents::unknown;
  const std::int64_t count = flags_trouble ? 0 : input.numel();
  call.output({count, input.dim()}, {1, std::max<std::int64_t>(count, 1)}, at::kLong);
  if (flags_trouble) {
    call.assume("A mask of NaNs is taken to select nothing.");
    return;
  }
  call.typical(0, [input] { return at::ones(input.sizes(), at::kBool).nonzero(); });
  recorder().doubt("A mask that needs real data is taken to select every element, which errs towards more memory.");
}

void masked_select(Call& call) {
  TORCH_CHECK(call.tensor("mask").scalar_type() == at::kBool, "masked_select: expected BoolTensor for mask");
  const std::vector<at::Tensor> both =
      at::broadcast_tensors({at::atleast_1d(call.tensor("self")), at::atleast_1d(call.tensor("mask"))});
  const at::Tensor selected = at::index(both[0], {std::optional(both[1])});
  if (call.invocation().operation.has_out) {
    call.output_like(selected).copy_(selected);
  } else {
    call.result(selected);
  }
  call.decomposed();
}

void unique(Call& call) {
  const at::Tensor input = call.tensor("self");
  const c10::IValue& dim = call.named("dim");
  const std::int64_t count = dim.isInt() ? input.size(dim.toInt()) : input.numel();
  call.output(dim.isInt() ? input.sizes() : c10::IntArrayRef(count), input.scalar_type());
  const auto optional_output = [&](const char* flag, c10::IntArrayRef sizes) {
    call.output(call.named(flag).toBool() ? sizes : c10::IntArrayRef({std::int64_t{0}}), at::kLong);
  };
  optional_output("return_inverse", dim.isInt() ? c10::IntArrayRef(count) : input.sizes());
  if (!call.named("return_counts").isNone()) optional_output("return_counts", count);
  call.scratch(static_cast<std::int64_t>(input.nbytes()));
  call.scratch(radix_sort_bytes(input.numel(), input.element_size(), 8));
  recorder().doubt("Values that need real data are taken to be all different, which errs towards more memory.");
}

void bincount(Call& call) {
  const at::Tensor weights = call.tensor("weights");
  const bool is_float = weights.defined() && weights.scalar_type() == at::kFloat;
  call.output({call.integer("minlength") > 0 ? call.integer("minlength") : call.tensor("self").numel()},
              !weights.defined() ? at::kLong : (is_float ? at::kFloat : at::kDouble));
  recorder().doubt("bincount of values that need real data is taken to have minlength bins, or else one per element.");
}

void repeat_interleave(Call& call) {
  const at::Tensor repeats = call.tensor("repeats");
  TORCH_CHECK(repeats.dim() == 1, "repeat_interleave only accept 1D vector as repeat");
  if (call.argument("output_size").isInt()) {
    call.output({call.integer("output_size")}, repeats.scalar_type());
  } else if (!try_from_values(call)) {
    call.output({repeats.numel()}, repeats.scalar_type());
    recorder().doubt("Repeat counts that need real data are taken as 1, which can be too little. Pass output_size.");
  }
}

void suppress_boxes(Call& call) {
  const at::Tensor boxes = call.tensor("dets");
  TORCH_CHECK(boxes.dim() == 2 && boxes.size(1) == 4,
              "boxes should be a 2d tensor with 4 elements in dimension 1, got ", boxes.sizes());
  const std::int64_t count = boxes.size(0);
  const at::Tensor order = std::get<1>(call.tensor("scores").sort(/*stable=*/true, 0, /*descending=*/true));
  const at::Tensor sorted = boxes.index_select(0, order);
  call.scratch(8 * count * ceil_div(count, 64));  // One bit per pair of boxes.
  call.output({count}, at::kLong);
  call.typical(0, [count] { return at::arange(count); });
  recorder().doubt("Non-maximum suppression is taken to keep every box, which errs towards more memory.");
}

}  // namespace

void add_data_dependent_rules(RuleTable& table) {
  table.add({"nonzero"}, from_values_or(nonzero));
  table.add({"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"},
            from_values_or(unique, KernelKind::sorting));
  table.add({"bincount"}, from_values_or(bincount));
  table.add({"torchvision::nms"}, from_values_or(suppress_boxes, KernelKind::sorting));
  table.add({"masked_select"}, {.run = masked_select});
  table.add({"repeat_interleave"}, {.run = repeat_interleave, .kind = KernelKind::indexing});
}

}  // namespace dryfit::device
