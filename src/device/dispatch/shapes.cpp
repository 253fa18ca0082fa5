#include "device/dispatch/shapes.h"

#include <ATen/ATen.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/record_function.h>
#include <fmt/format.h>

#include "device/session.h"
#include "device/values/values.h"
#include "dryfit/units.h"

namespace dryfit::device {
namespace {

using Results = std::vector<c10::IValue>;

constexpr auto kStructuredKey = c10::DispatchKey::CompositeExplicitAutogradNonFunctional;
constexpr std::int64_t kLargestProbeBytes = 64 * kMiB;

thread_local bool skip_out_kernels = false;
thread_local int plain_depth = 0;

// A structured operation's composite kernel runs the very shape function that its CUDA kernel does, then its out= form.
bool is_structured(const c10::OperatorHandle& handle) {
  return handle.hasKernelForDispatchKey(kStructuredKey) && handle.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

bool has_meta_kernel(const c10::OperatorHandle& handle) {
  return handle.hasKernelForDispatchKey(c10::DispatchKey::Meta);
}

/// The operation itself, or for an out= form the overload that returns its results, if that is `wanted`.
std::optional<c10::OperatorHandle> returning_form(const Operation& operation,
                                                  bool (*wanted)(const c10::OperatorHandle&)) {
  if (!operation.has_out) return wanted(operation.handle) ? std::optional(operation.handle) : std::nullopt;
  const std::vector<c10::Argument>& arguments = operation.handle.schema().arguments();
  const std::size_t inputs = arguments.size() - operation.destinations.size();
  const auto same_type = [](const c10::Argument& left, const c10::Argument& right) {
    return *left.type() == *right.type();
  };
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.name != operation.handle.schema().name()) continue;
    const std::optional<c10::OperatorHandle> other = c10::Dispatcher::singleton().findSchema(name);
    if (!other || !wanted(*other) || other->schema().arguments().size() != inputs) continue;
    if (std::equal(arguments.begin(), arguments.begin() + static_cast<std::ptrdiff_t>(inputs),
                   other->schema().arguments().begin(), same_type)) {
      return other;
    }
  }
  return std::nullopt;
}

Results run_structured(const c10::OperatorHandle& handle, const Invocation& invocation) {
  Results stack(invocation.arguments.begin(), invocation.arguments.begin() + std::ssize(handle.schema().arguments()));
  const auto restore = c10::make_scope_exit([was = std::exchange(skip_out_kernels, true)] { skip_out_kernels = was; });
  handle.callBoxedForDispatchKey(kStructuredKey, stack);
  return stack;
}

Results run_meta(const c10::OperatorHandle& handle, const Invocation& invocation) {
  Results stack;
  for (const c10::IValue& argument : invocation.arguments.first(handle.schema().arguments().size())) {
    stack.push_back(argument.isDevice() ? c10::Device(c10::kMeta) : map_tensors(argument, [](const at::Tensor& tensor) {
      if (tensor.is_cpu() && tensor.dim() == 0) return tensor;
      return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(c10::kMeta));
    }));
    if (argument.isGenerator()) stack.back() = c10::IValue();
  }
  handle.callBoxedForDispatchKey(c10::DispatchKey::Meta, stack);
  return stack;
}

bool can_probe(const Invocation& invocation) {
  std::int64_t bytes = 0;
  for (const c10::IValue& argument : invocation.arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      bytes += std::min(tensor.numel(), kLargestProbeBytes) * tensor.element_size();
    });
  }
  return bytes < kLargestProbeBytes && invocation.operation.handle.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

Results run_probe(const Invocation& invocation) {
  Results stack = host_arguments(invocation, host_copy);
  invocation.operation.handle.callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
  return stack;
}

}  // namespace

struct PlainDispatch::Guards {
  Unrecorded unrecorded;
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_modes{c10::autocast_dispatch_keyset | c10::python_ks};
  at::DisableRecordFunctionGuard no_profiling;
  at::impl::TorchFunctionDisabledState torch_function = at::impl::PythonTorchFunctionTLS::get_disabled_state();
};

PlainDispatch::PlainDispatch() : guards_(std::make_unique<Guards>()) {
  at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  ++plain_depth;
}

PlainDispatch::~PlainDispatch() {
  --plain_depth;
  at::impl::PythonTorchFunctionTLS::set_disabled_state(guards_->torch_function);
}

bool PlainDispatch::active() { return plain_depth > 0; }

bool skipping_out_kernels() { return skip_out_kernels; }

std::vector<c10::IValue> shapes_from_torch(const Invocation& invocation) {
  const Operation& operation = invocation.operation;
  if (const auto structured = returning_form(operation, is_structured)) return run_structured(*structured, invocation);
  // Compiled code calls out= forms, some of which have no Meta kernel of their own.
  if (const auto meta =
          has_meta_kernel(operation.handle) ? operation.handle : returning_form(operation, has_meta_kernel)) {
    try {
      return run_meta(*meta, invocation);
    } catch (const std::exception&) {
      // Meta kernels refuse some valid calls. The CPU kernel either answers or gives the true error.
      if (!can_probe(invocation)) throw;
    }
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      can_probe(invocation),
      fmt::format("The virtual GPU cannot tell what {} returns: it has no rule and no fake kernel. Add one with "
                  "torch.library.register_fake or dryfit's register_rule.",
                  c10::toString(operation.handle.operator_name())));
  if (operation.data_dependent_shape || !operation.handle.schema().name().starts_with("aten::")) {
    recorder().assume(
        fmt::format("{} has no rule; its results are sized as on the CPU for stand-in values.", operation.name));
  }
  return run_probe(invocation);
}

ResultModel model_of(const c10::IValue& result) {
  ResultModel model;
  if (result.isTensorList()) {
    model.form = ResultModel::Form::list;
    for (const c10::IValue& element : result.toListRef()) model.elements.push_back(model_of(element));
  } else if (result.isTensor() && result.toTensor().defined()) {
    const at::Tensor& tensor = result.toTensor();
    model.form = ResultModel::Form::tensor;
    model.dtype = tensor.scalar_type();
    model.sizes = tensor.sizes().vec();
    model.strides = tensor.is_non_overlapping_and_dense() ? tensor.strides().vec()
                                                          : at::infer_dense_strides(tensor.sizes(), tensor.strides());
  } else {
    model.value = result;
  }
  return model;
}

}  // namespace dryfit::device
