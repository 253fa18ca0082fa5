#include "device/dispatch/interception.h"

#include "device/dispatch/execute.h"
#include "device/dispatch/quiet.h"
#include "device/outside/extensions.h"
#include "device/rules/rules.h"
#include "device/rules/sparse.h"
#include "device/session.h"
#include "device/values/host_tensors.h"

namespace dryfit::device {
namespace {

using c10::DispatchKey;

bool is_torchs(const c10::OperatorHandle& handle) {
  constexpr std::array kTorchPrefixes = {"aten::",  "prim",     "c10d",      "_c10d",    "_dtensor",
                                         "_native", "inductor", "quantized", "symm_mem", "torch_nn::"};
  const auto starts_name = [&](const char* prefix) { return handle.schema().name().starts_with(prefix); };
  return std::ranges::any_of(kTorchPrefixes, starts_name);
}

// An operator from torch.library.custom_op has one body for all devices, which may launch anything.
bool is_custom_with_fake_kernel(const c10::OperatorHandle& handle) {
  return handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) &&
         handle.hasKernelForDispatchKey(DispatchKey::Meta) && !is_torchs(handle);
}

std::optional<c10::SafeKernelFunction> compiled_kernel_of(const c10::OperatorHandle& handle) {
  if (!has_virtual_driver() || is_torchs(handle) || !handle.hasKernelForDispatchKey(DispatchKey::CUDA))
    return std::nullopt;
  c10::SafeKernelFunction kernel = handle.getComputedKernelForDispatchKey(DispatchKey::CUDA);
  // That is where torch says that a kernel was registered from Python.
  const auto names = [&](const char* place) { return kernel.debug().find(place) != std::string::npos; };
  return names(".py:") || names("/dev/null") ? std::nullopt : std::optional(std::move(kernel));
}

std::vector<at::Tensor> virtual_tensors_in(std::span<const c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (storage_of(tensor) != nullptr) tensors.push_back(tensor);
    });
  }
  return tensors;
}

bool needs_our_kernel(const c10::OperatorHandle& handle) {
  if (handle.hasKernelForDispatchKey(DispatchKey::CUDA) || is_custom_with_fake_kernel(handle)) return true;
  const Rule* rule = find_rule(handle.operator_name());
  if (rule != nullptr && (rule->replaces_composite || !handle.schema().name().starts_with("aten::"))) return true;
  // On a CPU build the foreach operations have only their looping composite.
  const bool is_foreach = handle.schema().name().starts_with("aten::_foreach_") && !handle.hasTag(at::Tag::generated);
  return (is_foreach || handle.hasKernelForDispatchKey(DispatchKey::CPU)) && !composite_on_cuda(handle.schema().name());
}

void virtual_kernel(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const DeviceLock lock;
  session().interception().run(handle, *stack);
}

void cpu_kernel(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  handle.callBoxedForDispatchKey(DispatchKey::CPU, *stack);
}

void refuse_layout(const c10::OperatorHandle& handle, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "The virtual GPU has no quantized or strided nested tensors, and ",
                              handle.schema().name(), " was given one. Estimate with ordinary tensors, padded.");
}

// These have kernels of their own, which would hand virtual pointers to the driver.
constexpr std::array kRefusedLayouts = {LayoutKeys{DispatchKey::NestedTensorCUDA, DispatchKey::NestedTensorCPU},
                                        LayoutKeys{DispatchKey::QuantizedCUDA, DispatchKey::QuantizedCPU}};

// A CPU build has only the host's kernels.
bool has_kernel_for(const c10::OperatorHandle& handle, const LayoutKeys& layout) {
  return handle.hasKernelForDispatchKey(layout.on_gpu) || handle.hasKernelForDispatchKey(layout.on_host);
}

}  // namespace

// The dispatcher is locked while it calls this, so the work waits for the next kernel or module.
struct Interception::Listener final : c10::OpRegistrationListener {
  explicit Listener(Interception& owner) : owner(owner) {}
  void onOperatorRegistered(const c10::OperatorHandle& /*handle*/) override { owner.has_new_operations_ = true; }
  void onOperatorDeregistered(const c10::OperatorHandle& /*handle*/) override { owner.has_lost_operations_ = true; }
  Interception& owner;
};

Interception::Interception() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  general_.push_back(dispatcher.addRegistrationListener(std::make_unique<Listener>(*this)));
  // A CPU build has no kernel at all for the operations that only CUDA has.
  general_.push_back(dispatcher.registerFallback(
      DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedFunction<virtual_kernel>(), "dryfit"));
  cover_new_operations();
}

void Interception::cover_new_operations() {
  if (!has_new_operations_.exchange(false)) return;
  const Quiet quiet;  // torch warns of each kernel that is put in front of another.
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto starts_name = [&](const std::string& prefix) { return name.name.starts_with(prefix); };
    if (covered_.contains(name) || (std::ranges::any_of(left_alone_, starts_name) && find_rule(name) == nullptr))
      continue;
    if (const auto handle = c10::Dispatcher::singleton().findSchema(name)) cover(*handle);
  }
}

void Interception::cover(const c10::OperatorHandle& handle) {
  using Kernel = c10::KernelFunction;
  const c10::OperatorName& name = handle.operator_name();
  const auto put_in_front = [&](DispatchKey key, Kernel kernel) {
    covered_[name].push_back(
        c10::Dispatcher::singleton().registerImpl(name, key, std::move(kernel), std::nullopt, nullptr, "dryfit"));
  };
  for (const LayoutKeys& layout : kRefusedLayouts) {
    if (has_kernel_for(handle, layout)) put_in_front(layout.on_gpu, Kernel::makeFromBoxedFunction<refuse_layout>());
  }
  for (const LayoutKeys& layout : kSparseLayouts) {
    if (has_kernel_for(handle, layout)) put_in_front(layout.on_gpu, sparse_kernel(layout));
  }
  if (!needs_our_kernel(handle)) return;
  if (auto kernel = compiled_kernel_of(handle)) host_code_.insert_or_assign(name, *std::move(kernel));
  // The fake process group would leave host tensors unreduced.
  if (name.name.starts_with("c10d::") && find_rule(name) != nullptr && session().job().world_size > 1) {
    put_in_front(DispatchKey::CPU, Kernel::makeFromBoxedFunction<virtual_kernel>());
  }
  if (!only_changes_metadata(handle)) {
    put_in_front(DispatchKey::CUDA, Kernel::makeFromBoxedFunction<virtual_kernel>());
  } else if (!name.name.starts_with("aten::") || !handle.hasKernelForDispatchKey(DispatchKey::CUDA)) {
    // torch's own CUDA views touch no hardware, and a boxed call in front would cost more than they do.
    put_in_front(DispatchKey::CUDA, Kernel::makeFromBoxedFunction<cpu_kernel>());
  }
}

void Interception::leave_alone(std::string_view prefix) {
  left_alone_.emplace_back(prefix);
  // A user's rule still comes first.
  std::erase_if(covered_, [&](const auto& entry) {
    return entry.first.name.starts_with(prefix) && find_rule(entry.first) == nullptr;
  });
}

void Interception::cover_host_kernels() {
  if (on_host_.empty()) on_host_ = register_host_kernels();
}

void Interception::look_rules_up_again() {
  by_handle_.clear();
  has_new_operations_ = true;
}

bool Interception::run_host_code(const c10::OperatorHandle& handle, torch::jit::Stack& stack) {
  const auto found = host_code_.find(handle.operator_name());
  if (found == host_code_.end()) return false;
  const std::size_t count = handle.schema().arguments().size();
  torch::jit::Stack own(stack.end() - static_cast<std::ptrdiff_t>(count), stack.end());
  try {
    call_extension(handle.schema().name(), virtual_tensors_in(own), [&] {
      found->second.callBoxed(handle, c10::DispatchKeySet(DispatchKey::CUDA), &own);
      return virtual_tensors_in(own);
    });
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception&) {
    if (!driver_has_refused() || !handle.hasKernelForDispatchKey(DispatchKey::Meta)) throw;
    host_code_.erase(handle.operator_name());
    return false;
  }
  torch::jit::drop(stack, count);
  std::ranges::move(own, std::back_inserter(stack));
  return true;
}

void Interception::run(const c10::OperatorHandle& handle, torch::jit::Stack& stack) {
  if (has_new_operations_) cover_new_operations();
  if (has_lost_operations_ && has_lost_operations_.exchange(false)) by_handle_.clear();
  Operation*& operation = by_handle_[handle];
  if (operation == nullptr) {
    const Rule* rule = find_rule(handle.operator_name());
    operation = &operations_.emplace_back(handle, rule != nullptr ? *rule : default_rule(handle), rule != nullptr);
  }
  if (host_code_.empty() || operation->has_own_rule || !run_host_code(handle, stack)) execute(*operation, stack);
}

}  // namespace dryfit::device
