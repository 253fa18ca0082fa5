#include "device/values.h"

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>
#include <fmt/format.h>

#include "device/generator.h"
#include "device/host_tensors.h"
#include "device/session.h"
#include "device/shapes.h"

namespace dryfit::device {
namespace {

constexpr std::int64_t kMostGuesses = 4096;

bool is_integer(const at::Tensor& tensor) { return c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true); }

std::int64_t stored_elements(const at::Tensor& tensor) { return storage_of(tensor)->bytes / tensor.element_size(); }

bool may_hold_values(const at::Tensor& tensor) {
  return stored_elements(tensor) <= (is_integer(tensor) ? kMostIntegers : kMostFloats);
}

bool fills_storage(const at::Tensor& tensor) {
  return tensor.numel() == stored_elements(tensor) && tensor.is_non_overlapping_and_dense();
}

// An unknown number reads as 1, which is safe to divide by and to take the logarithm of. An unknown flag reads as
// false, which skips the branches that handle rare events.
double guess_for(const at::Tensor& tensor) {
  const VirtualStorage* storage = storage_of(tensor);
  const double usual = tensor.scalar_type() == at::kBool ? 0 : 1;
  return storage == nullptr ? usual : storage->guess.value_or(usual);
}

at::Tensor view_of(const c10::Storage& values, const at::Tensor& tensor) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(values), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

/// A view of the tensor's host copy, which is first made from guesses if there is none.
at::Tensor writable_values(const at::Tensor& tensor) {
  VirtualStorage& storage = *storage_of(tensor);
  if (!storage.values) {
    const auto options = at::TensorOptions(tensor.dtype());
    const std::int64_t elements = stored_elements(tensor) + 1;  // A storage need not hold a whole number of them.
    storage.values = (storage.contents == Contents::blank ? at::zeros({elements}, options)
                                                          : at::full({elements}, guess_for(tensor), options))
                         .storage();
  }
  return view_of(storage.values, tensor);
}

/// What a call's inputs allow its outputs to be.
struct Evidence {
  Contents contents = Contents::known;
  std::int64_t unknown_elements = 0;

  void add(const at::Tensor& tensor) {
    const Contents read = contents_of(tensor);
    if (read >= Contents::unknown) unknown_elements += std::min(tensor.numel(), kMostGuesses + 1);
    contents = std::max(contents, std::min(read, Contents::guessed));
  }

  // A storage has one state, so after a write to a part of it, it is no better known than the rest was.
  void add_untouched(const at::Tensor& tensor) {
    const Contents rest = contents_of(tensor);
    if (rest != Contents::blank && !fills_storage(tensor))
      contents = std::max(contents, std::min(rest, Contents::guessed));
  }
};

Evidence weigh_inputs(const Invocation& invocation) {
  const Operation& operation = invocation.operation;
  Evidence evidence{.contents = operation.random ? Contents::typical : Contents::known};
  for (std::size_t index = 0; index < invocation.arguments.size(); ++index) {
    const bool receives = std::ranges::find(operation.destinations, index) != operation.destinations.end();
    const bool only_written = receives && (operation.has_out || operation.rule.overwrites);
    for_each_tensor(invocation.arguments[index], [&](const at::Tensor& tensor) {
      const bool is_virtual = storage_of(tensor) != nullptr;
      if (is_virtual && receives) evidence.add_untouched(tensor);
      if (!only_written) evidence.add(tensor);
    });
  }
  return evidence;
}

void compute_on_host(const Invocation& invocation) {
  const PlainDispatch plain;
  std::vector<c10::IValue> stack = host_arguments(invocation, [&](const at::Tensor& tensor) {
    return may_hold_values(tensor) ? writable_values(tensor) : values_of(tensor);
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

bool try_compute(const Invocation& invocation, c10::ArrayRef<at::Tensor> outputs) {
  if (!std::ranges::all_of(outputs, may_hold_values)) return false;
  const auto steers_code = [](const at::Tensor& output) { return is_integer(output) || output.numel() == 1; };
  const bool all_steer = std::ranges::all_of(outputs, steers_code);
  const Evidence evidence = weigh_inputs(invocation);
  if (invocation.operation.random && !all_steer) return false;
  const bool rule_knows_better = invocation.guess || !invocation.typical.empty();
  if (evidence.contents == Contents::guessed &&
      (!all_steer || rule_knows_better || evidence.unknown_elements > kMostGuesses)) {
    return false;
  }
  if (!invocation.operation.handle.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) return false;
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

}  // namespace

Contents contents_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return Contents::known;
  const VirtualStorage* storage = storage_of(tensor);
  // A few known values can be expanded to a size that would take hours to compute with.
  if (storage != nullptr)
    return tensor.numel() > kMostIntegers ? std::max(storage->contents, Contents::unknown) : storage->contents;
  return tensor.has_storage() ? host_contents_of(tensor.storage()).value_or(Contents::known) : Contents::known;
}

at::Tensor values_of(const at::Tensor& tensor) {
  const VirtualStorage* storage = storage_of(tensor);
  if (storage == nullptr) return tensor;
  if (storage->contents < Contents::unknown && storage->values) return view_of(storage->values, tensor);
  const PlainDispatch plain;
  return at::full({}, guess_for(tensor), at::TensorOptions(tensor.dtype())).expand(tensor.sizes());
}

at::Tensor host_copy(const at::Tensor& tensor) {
  const std::vector<std::int64_t> strides = at::infer_dense_strides(tensor.sizes(), tensor.strides());
  at::Tensor copy = at::empty_strided(tensor.sizes(), strides, at::TensorOptions(tensor.dtype()));
  // Zero is a valid index into anything.
  return is_integer(tensor) && !has_usable_values(tensor) ? copy.zero_() : copy.copy_(values_of(tensor));
}

bool is_known_mask(const at::Tensor& tensor) {
  if (tensor.dim() != 2 || tensor.numel() <= kMostFloats || tensor.numel() > kMostIntegers || tensor.is_complex() ||
      !has_usable_values(tensor))
    return false;
  if (tensor.scalar_type() == at::kBool) return true;
  const PlainDispatch plain;
  const at::Tensor values = values_of(tensor);
  const auto is_flag = [](const at::Tensor& part) { return part.eq(0).logical_or_(part.eq(1)).all().item<bool>(); };
  // The first row turns away nearly every weight.
  return is_flag(values[0]) && is_flag(values);
}

void set_values(const at::Tensor& tensor, const std::function<at::Tensor()>& values, Contents contents, bool is_mask) {
  Evidence evidence{.contents = contents};
  evidence.add_untouched(tensor);
  if (!(may_hold_values(tensor) || (is_mask && fills_storage(tensor))) || contents >= Contents::unknown) {
    forget_values(tensor, std::nullopt);
    return;
  }
  const PlainDispatch plain;
  writable_values(tensor).copy_(values());
  storage_of(tensor)->contents = evidence.contents;
}

void forget_values(const at::Tensor& tensor, std::optional<double> guess) {
  VirtualStorage* storage = storage_of(tensor);
  if (storage == nullptr || tensor.numel() == 0) return;
  storage->contents = Contents::unknown;
  storage->values = {};
  storage->guess = guess;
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
  c10::SmallVector<at::Tensor, 4> outputs;
  const auto collect = [&](const at::Tensor& tensor) {
    if (storage_of(tensor) != nullptr && tensor.numel() > 0) outputs.push_back(tensor);
  };
  for (const std::size_t index : invocation.operation.written) for_each_tensor(invocation.arguments[index], collect);
  if (invocation.operation.destinations.empty()) {
    for (const c10::IValue& result : invocation.results) for_each_tensor(result, collect);
  }
  if (outputs.empty() || try_compute(invocation, outputs)) return;
  for (const at::Tensor& output : outputs) forget_values(output, invocation.guess);
  for (const auto& [index, values] : invocation.typical) {
    set_values(invocation.results[index].toTensor(), values, Contents::typical);
  }
}

void note_read(const at::Tensor& tensor, std::string_view value) {
  if (contents_of(tensor) == Contents::known) return;
  note_made_up_value();
  recorder().assume_once_per_line(fmt::format(
      "A value that needs real data was read and taken as {}; any branch or size that uses it follows that.", value));
}

}  // namespace dryfit::device
