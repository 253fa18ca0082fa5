// Operations whose results' shapes depend on values. Known values give the true shape; otherwise the rule takes the
// largest that could occur.

#include "device/dispatch/operation.h"
#include "device/dispatch/shapes.h"
#include "device/rules/rules.h"
#include "device/session.h"
#include "device/values/assumed_sizes.h"
#include "device/values/bounds.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

/// How many different values a tensor can hold, if that is less than its elements.
std::optional<std::int64_t> classes_in(const at::Tensor& tensor) {
  const Bounds bounds = stated_bounds_of(tensor);
  const double classes = bounds.high - bounds.low + 1;
  if ((tensor.is_floating_point() && !bounds.is_certain()) || !(classes < elements(tensor))) return std::nullopt;
  return static_cast<std::int64_t>(classes);
}

std::int64_t most_distinct(const Call& call) {
  const at::Tensor input = call.tensor("self");
  const c10::IValue& dim = call.named("dim");
  if (dim.isInt()) return input.size(dim.toInt());
  return call.name().ends_with("consecutive") ? input.numel() : classes_in(input).value_or(input.numel());
}

std::optional<std::int64_t> most_bins(const Call& call) {
  const double largest = stated_bounds_of(call.tensor("self")).high;
  if (!(largest < 1e15)) return std::nullopt;
  return std::max(call.integer("minlength"), static_cast<std::int64_t>(largest) + 1);
}

/// The most entries that the results could have with real data, where they have `count` with assumed values.
std::optional<std::int64_t> most_entries(const Call& call, std::int64_t count) {
  if (call.name() == "bincount") return most_bins(call);
  if (call.name().find("unique") != std::string::npos) return most_distinct(call);
  const at::Tensor input = call.arguments()[0].toTensor();
  if (call.name() == "nonzero") return input.numel();
  if (call.name() != "repeat_interleave") return input.size(0);
  const Bounds repeats = stated_bounds_of(input);
  if (repeats.are_counts) return count;
  const double most = repeats.high * elements(input);
  return most < 1e15 ? std::optional(static_cast<std::int64_t>(most)) : std::nullopt;
}

void note_entries_from(Call& call, Contents contents, const at::Tensor& first_result) {
  if (contents <= Contents::drawn) return;
  const std::int64_t count = first_result.size(call.named("dim").toOptional<std::int64_t>().value_or(0));
  const std::optional<std::int64_t> most = most_entries(call, count);
  if (!most) {
    note_shape_from(contents);
  } else if (*most > count) {
    assume_size(call.invocation(),
                contents == Contents::alike
                    ? "A size follows from values that ranks which were not run are taken to send."
                    : "A size follows from assumed values, such as even routing.",
                count, *most);
  }
}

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
  std::vector<c10::IValue> results;
  {
    const PlainDispatch plain;
    results = host_arguments(invocation, host_copy);
    invocation.operation.handle.callBoxed(results);
  }
  note_entries_from(call, contents, results[0].toTensor());
  for (const c10::IValue& result : results) {
    const at::Tensor& values = result.toTensor();
    const at::Tensor output =
        call.name() == "nonzero"
            ? call.output(values.sizes(), {1, std::max<std::int64_t>(values.size(0), 1)}, at::kLong)
            : call.output(values.sizes(), values.scalar_type());
    copy_values(output, values, contents);
  }
  propagate_bounds(invocation);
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
  const bool flags_trouble = (storage_of(input)->guess == 0.0 && contents_of(input) == Contents::unknown) ||
                             as_type(stated_bounds_of(input), at::kBool).high == 0;
  const std::int64_t count = flags_trouble ? 0 : input.numel();
  assume_size(call.invocation(),
              "A mask that needs real data is taken to select every element, which errs towards more memory.", count,
              count);
  call.output({count, input.dim()}, {1, std::max<std::int64_t>(count, 1)}, at::kLong);
  if (flags_trouble) {
    call.assume("A mask of NaNs is taken to select nothing.");
    return;
  }
  call.typical(0, [input] { return at::ones(input.sizes(), at::kBool).nonzero(); });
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
  const std::int64_t count = most_distinct(call);
  assume_size(call.invocation(),
              "Values that need real data are taken to be as different as they can be, which errs towards more memory.",
              count, count);
  call.output(dim.isInt() ? input.sizes() : c10::IntArrayRef(count), input.scalar_type());
  const auto optional_output = [&](const char* flag, c10::IntArrayRef sizes) {
    call.output(call.named(flag).toBool() ? sizes : c10::IntArrayRef({std::int64_t{0}}), at::kLong);
  };
  optional_output("return_inverse", dim.isInt() ? c10::IntArrayRef(count) : input.sizes());
  if (!call.named("return_counts").isNone()) optional_output("return_counts", count);
  call.scratch(static_cast<std::int64_t>(input.nbytes()));
  call.scratch(radix_sort_bytes(input.numel(), input.element_size(), 8));
  if (dim.isInt() || count == 0) return;
  // The values are dealt to the elements in turn, so the three results agree.
  const Bounds bounds = stated_bounds_of(input);
  const auto turns = [input, count] { return at::arange(input.numel()).remainder(count); };
  if (count < input.numel() || !(input.is_floating_point() || bounds.is_finite()))
    call.typical(0, [count, low = bounds.low] { return at::arange(count) + (std::isinf(low) ? 0 : low); });
  call.typical(1, [input, turns] { return turns().view(input.sizes()); });
  if (!call.named("return_counts").isNone()) call.typical(2, [turns] { return turns().bincount(); });
}

void bincount(Call& call) {
  const at::Tensor weights = call.tensor("weights");
  const bool is_float = weights.defined() && weights.scalar_type() == at::kFloat;
  const std::int64_t least = call.integer("minlength");
  const std::optional<std::int64_t> most = most_bins(call);
  if (!most) {
    recorder().doubt(
        "bincount of values that need real data is taken to have minlength bins, or else one per element.");
  } else if (*most > least) {
    assume_size(call.invocation(),
                "bincount is taken to meet the largest value that it could, which errs towards more memory.", *most,
                *most);
  }
  call.output({most.value_or(least > 0 ? least : call.tensor("self").numel())},
              !weights.defined() ? at::kLong : (is_float ? at::kFloat : at::kDouble));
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
  assume_size(call.invocation(), "Non-maximum suppression is taken to keep every box, which errs towards more memory.",
              count, count);
  call.scratch(8 * count * ceil_div(count, 64));  // One bit per pair of boxes.
  call.output({count}, at::kLong);
  call.typical(0, [count] { return at::arange(count); });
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
