#include "device/values/values.h"

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>

#include "device/dispatch/shapes.h"
#include "device/hooks/generator.h"
#include "device/session.h"
#include "device/values/bounds.h"
#include "device/values/host_tensors.h"
#include "device/values/recipe.h"

namespace dryfit::device {
namespace {

constexpr std::int64_t kMostGuesses = 4096;

bool is_integer(const at::Tensor& tensor) { return c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true); }

std::int64_t stored_elements(const at::Tensor& tensor) { return storage_of(tensor)->bytes / tensor.element_size(); }

bool may_hold_values(const at::Tensor& tensor) {
  return stored_elements(tensor) <= (is_integer(tensor) ? kMostIntegers : kMostFloats);
}

// An unknown number reads as 1, which is safe to divide by and to take the logarithm of. An unknown flag reads as
// false, which skips the branches that handle rare events.
double guess_for(const at::Tensor& tensor) {
  const VirtualStorage* storage = storage_of(tensor);
  const double usual = tensor.scalar_type() == at::kBool ? 0 : 1;
  if (storage == nullptr) return usual;
  return possible_value(as_type(storage->bounds, tensor.scalar_type()), storage->guess.value_or(usual),
                        is_integer(tensor));
}

at::Tensor view_of(const c10::Storage& values, const at::Tensor& tensor) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(values), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

/// Null if it has none. A small storage needs no recipe afterwards.
c10::Storage stored_values(const at::Tensor& tensor) {
  VirtualStorage& storage = *storage_of(tensor);
  if (!storage.recipe) return storage.values;
  c10::Storage values = follow_recipe(storage);
  if (!values) {
    forget_values(tensor, storage.guess);
  } else if (may_hold_values(tensor)) {
    storage.recipe = nullptr;
    storage.values = values;
  }
  return values;
}

/// A view of a small tensor's host copy, which is first made from guesses if there is none.
at::Tensor host_view(const at::Tensor& tensor) {
  VirtualStorage& storage = *storage_of(tensor);
  if (!stored_values(tensor)) {
    const auto options = at::TensorOptions(tensor.dtype());
    const std::int64_t elements = stored_elements(tensor) + 1;  // A storage need not hold a whole number of them.
    storage.values = (storage.contents == Contents::blank ? at::zeros({elements}, options)
                                                          : at::full({elements}, guess_for(tensor), options))
                         .storage();
  }
  return view_of(storage.values, tensor);
}

at::Tensor writable_values(const at::Tensor& tensor) {
  VirtualStorage& storage = *storage_of(tensor);
  host_view(tensor);
  // A recipe that has these values among its inputs needs them as they were.
  if (storage.values.use_count() > 1) storage.values = at::empty({0}, at::kByte).set_(storage.values).clone().storage();
  return view_of(storage.values, tensor);
}

bool is_computed_later(const at::Tensor& tensor) {
  const VirtualStorage* storage = storage_of(tensor);
  // A few known values can be expanded to a size that would take hours to compute with.
  return storage != nullptr && tensor.numel() > 0 && (storage->recipe || tensor.numel() > kMostIntegers);
}

/// What a call's inputs allow its outputs to be.
struct Evidence {
  Contents contents = Contents::known;
  std::int64_t unknown_elements = 0;  ///< Or not computed yet.
  bool needs_recipe = false;

  void add(const at::Tensor& tensor) {
    const Contents read = contents_of(tensor);
    needs_recipe |= is_computed_later(tensor);
    if (read >= Contents::unknown || is_computed_later(tensor))
      unknown_elements += std::min(tensor.numel(), kMostGuesses + 1);
    contents = std::max(contents, std::min(read, Contents::guessed));
  }

  // A storage has one state, so after a write to a part of it, it is no better known than the rest was.
  void add_untouched(const at::Tensor& tensor) {
    const Contents rest = contents_of(tensor);
    if (rest == Contents::blank || fills_storage(tensor)) return;
    contents = std::max(contents, std::min(rest, Contents::guessed));
    needs_recipe |= is_computed_later(tensor);
  }
};

Evidence weigh_inputs(const Invocation& invocation) {
  const Operation& operation = invocation.operation;
  Evidence evidence{.contents = operation.random ? Contents::drawn : Contents::known};
  for (std::size_t index = 0; index < invocation.arguments.size(); ++index) {
    const bool receives = std::ranges::find(operation.destinations, index) != operation.destinations.end();
    for_each_tensor(invocation.arguments[index], [&](const at::Tensor& tensor) {
      const bool is_virtual = storage_of(tensor) != nullptr;
      if (is_virtual && receives) evidence.add_untouched(tensor);
      if (!operation.only_writes(index)) evidence.add(tensor);
    });
  }
  return evidence;
}

void compute_on_host(const Invocation& invocation) {
  const PlainDispatch plain;
  for (const std::size_t index : invocation.operation.written) {
    for_each_tensor(invocation.arguments[index], [](const at::Tensor& tensor) {
      if (storage_of(tensor) != nullptr && tensor.numel() > 0) writable_values(tensor);
    });
  }
  std::vector<c10::IValue> stack = host_arguments(invocation, [&](const at::Tensor& tensor) {
    return may_hold_values(tensor) ? host_view(tensor) : values_of(tensor);
  });
  invocation.operation.handle.callBoxed(stack);
  if (!invocation.operation.destinations.empty()) return;
  for (std::size_t index = 0; index < stack.size(); ++index) {
    std::vector<at::Tensor> computed;
    for_each_tensor(stack[index], [&](const at::Tensor& tensor) { computed.push_back(tensor); });
    std::size_t next = 0;
    for_each_tensor(invocation.results[index], [&](const at::Tensor& result) {
      const at::Tensor& value = computed.at(next++);
      TORCH_CHECK(value.sizes() == result.sizes());
      if (storage_of(result) != nullptr) writable_values(result).copy_(value);
    });
  }
}

// Nearly every call in a step has an input of this kind, so it is looked for first.
bool reads_large_unknown(const Invocation& invocation) {
  for (std::size_t index = 0; index < invocation.arguments.size(); ++index) {
    const c10::IValue& argument = invocation.arguments[index];
    const VirtualStorage* storage = argument.isTensor() ? storage_of(argument.toTensor()) : nullptr;
    if (storage != nullptr && storage->contents >= Contents::unknown && argument.toTensor().numel() > kMostGuesses &&
        !invocation.operation.only_writes(index)) {
      return true;
    }
  }
  return false;
}

bool try_compute(const Invocation& invocation, c10::ArrayRef<at::Tensor> outputs) {
  if (reads_large_unknown(invocation)) return false;
  const auto steers_code = [](const at::Tensor& output) { return is_integer(output) || output.numel() == 1; };
  const bool all_steer = std::ranges::all_of(outputs, steers_code);
  if (invocation.operation.random && !all_steer) return false;
  if (!invocation.operation.handle.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) return false;
  const Evidence evidence = weigh_inputs(invocation);
  const bool all_small = std::ranges::all_of(outputs, may_hold_values);
  if (evidence.contents <= Contents::typical && (evidence.needs_recipe || !all_small)) {
    if (!defer_call(invocation)) return false;
    for (const at::Tensor& output : outputs) {
      storage_of(output)->contents = evidence.contents;
      storage_of(output)->guess = invocation.guess;  // In case the recipe fails.
    }
    return true;
  }
  if (!all_small) return false;
  const bool rule_knows_better = invocation.guess || !invocation.typical.empty();
  if (evidence.contents == Contents::guessed &&
      (!all_steer || rule_knows_better || evidence.unknown_elements > kMostGuesses)) {
    return false;
  }
  try {
    compute_on_host(invocation);
  } catch (const c10::IndexError&) {
    if (evidence.contents == Contents::known) throw;  // A real GPU stops here too, with a device-side assertion.
    return false;
  } catch (const std::exception&) {
    return false;  // The CPU lacks this dtype, or a guess was not a valid input.
  }
  for (const at::Tensor& output : outputs) storage_of(output)->contents = evidence.contents;
  return true;
}

c10::SmallVector<at::Tensor, 4> outputs_of(const Invocation& invocation) {
  c10::SmallVector<at::Tensor, 4> outputs;
  const auto collect = [&](const at::Tensor& tensor) {
    if (storage_of(tensor) != nullptr && tensor.numel() > 0) outputs.push_back(tensor);
  };
  for (const std::size_t index : invocation.operation.written) for_each_tensor(invocation.arguments[index], collect);
  if (invocation.operation.destinations.empty()) {
    for (const c10::IValue& result : invocation.results) for_each_tensor(result, collect);
  }
  return outputs;
}

Bounds bounds_of_output(const Invocation& invocation, const at::Tensor& output, std::size_t position) {
  const BoundsRule rule = invocation.operation.bounds_rule;
  return rule == nullptr ? Bounds{} : bounds_after_write(output, rule(invocation, position));
}

}  // namespace

bool fills_storage(const at::Tensor& tensor) {
  return tensor.numel() == stored_elements(tensor) && tensor.is_non_overlapping_and_dense();
}

Contents contents_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return Contents::known;
  const VirtualStorage* storage = storage_of(tensor);
  if (storage != nullptr) {
    const bool is_too_large = tensor.numel() > kLargestKnownBytes / tensor.element_size();  // Perhaps by expanding.
    return is_too_large ? std::max(storage->contents, Contents::unknown) : storage->contents;
  }
  return tensor.has_storage() ? host_contents_of(tensor.storage()).value_or(Contents::known) : Contents::known;
}

Contents computed_contents_of(const at::Tensor& tensor) {
  if (is_computed_later(tensor) && has_usable_values(tensor)) stored_values(tensor);
  return contents_of(tensor);
}

bool is_known_now(const at::Tensor& tensor) {
  return contents_of(tensor) == Contents::known && !is_computed_later(tensor);
}

at::Tensor values_of(const at::Tensor& tensor) {
  const VirtualStorage* storage = storage_of(tensor);
  if (storage == nullptr) return tensor;
  if (storage->contents < Contents::unknown && tensor.numel() > 0) {
    if (const c10::Storage values = stored_values(tensor)) return view_of(values, tensor);
  }
  const PlainDispatch plain;
  return at::full({}, guess_for(tensor), at::TensorOptions(tensor.dtype())).expand(tensor.sizes());
}

at::Tensor host_copy(const at::Tensor& tensor) {
  const std::vector<std::int64_t> strides = at::infer_dense_strides(tensor.sizes(), tensor.strides());
  at::Tensor copy = at::empty_strided(tensor.sizes(), strides, at::TensorOptions(tensor.dtype()));
  // Zero is a valid index into anything.
  return is_integer(tensor) && computed_contents_of(tensor) > Contents::typical ? copy.zero_()
                                                                                : copy.copy_(values_of(tensor));
}

void set_values(const at::Tensor& tensor, const std::function<at::Tensor()>& values, Contents contents) {
  if (tensor.numel() == 0) return;
  if (!may_hold_values(tensor) || contents >= Contents::unknown) {
    forget_values(tensor, std::nullopt);
    return;
  }
  const PlainDispatch plain;
  const at::Tensor given = values();
  if (fills_storage(tensor)) storage_of(tensor)->recipe = nullptr;
  writable_values(tensor).copy_(given);
  Evidence evidence{.contents = contents};
  evidence.add_untouched(tensor);
  storage_of(tensor)->contents = evidence.contents;
  storage_of(tensor)->bounds = {};
}

void copy_values(const at::Tensor& to, const at::Tensor& from, Contents contents) {
  if (to.numel() == 0) return;
  const std::optional<double> guess = storage_of(from) != nullptr ? storage_of(from)->guess : std::nullopt;
  Evidence evidence{.contents = contents};
  evidence.add(from);
  evidence.add_untouched(to);
  const Bounds bounds = evidence.contents > Contents::drawn
                            ? bounds_after_write(to, fills_storage(to) ? stated_bounds_of(from) : bounds_of(from))
                            : Bounds{};
  const auto copy = [](const std::vector<at::Tensor>& both) { return std::vector{both[0].copy_(both[1])}; };
  if (contents_of(from) < Contents::unknown && may_hold_values(to) && !evidence.needs_recipe) {
    set_values(to, [&] { return values_of(from); }, evidence.contents);
  } else if (evidence.contents <= Contents::typical &&
             defer(std::array{Ingredient{to, true, !fills_storage(to)}, Ingredient{from}}, {}, {}, copy)) {
    storage_of(to)->contents = evidence.contents;
    storage_of(to)->guess = guess;
  } else {
    forget_values(to, guess);
  }
  storage_of(to)->bounds = bounds;
}

void forget_values(VirtualStorage& storage, std::optional<double> guess) {
  storage.contents = Contents::unknown;
  storage.values = {};
  storage.recipe = nullptr;
  storage.guess = guess;
  storage.bounds = {};
}

void forget_values(const at::Tensor& tensor, std::optional<double> guess) {
  if (VirtualStorage* storage = storage_of(tensor); storage != nullptr && tensor.numel() > 0)
    forget_values(*storage, guess);
}

std::vector<c10::IValue> host_arguments(const Invocation& invocation,
                                        const std::function<at::Tensor(const at::Tensor&)>& convert) {
  const std::vector<c10::Argument>& formal = invocation.operation.handle.schema().arguments();
  std::vector<c10::IValue> stack;
  for (std::size_t index = 0; index < formal.size(); ++index) {
    const c10::IValue& argument = invocation.arguments[index];
    if (formal[index].name() == "generator") {
      stack.emplace_back(host_generator(argument.toOptional<at::Generator>()));
    } else if (argument.isDevice()) {
      stack.emplace_back(c10::Device(c10::kCPU));
    } else {
      stack.push_back(map_tensors(argument, [&](const at::Tensor& tensor) {
        return storage_of(tensor) != nullptr ? convert(tensor) : tensor;
      }));
    }
  }
  return stack;
}

void propagate_values(const Invocation& invocation) {
  const c10::SmallVector<at::Tensor, 4> outputs = outputs_of(invocation);
  // An output can be an input too, so its bounds are worked out before anything changes.
  c10::SmallVector<Bounds, 4> bounds;
  for (const at::Tensor& output : outputs) bounds.push_back(bounds_of_output(invocation, output, bounds.size()));
  if (!outputs.empty() && !try_compute(invocation, outputs)) {
    for (const at::Tensor& output : outputs) forget_values(output, invocation.guess);
    for (const auto& [index, values] : invocation.typical) {
      set_values(invocation.results[index].toTensor(), values, Contents::typical);
    }
  }
  for (std::size_t index = 0; index < outputs.size(); ++index) storage_of(outputs[index])->bounds = bounds[index];
}

void propagate_bounds(const Invocation& invocation) {
  std::size_t position = 0;
  for (const at::Tensor& output : outputs_of(invocation))
    storage_of(output)->bounds = bounds_of_output(invocation, output, position++);
}

void note_shape_from(Contents contents) {
  ++session().known_numbers_read;
  if (contents == Contents::alike || contents == Contents::typical)
    recorder().doubt("A size follows from assumed values, such as even routing. Real data can make it larger.");
}

}  // namespace dryfit::device
