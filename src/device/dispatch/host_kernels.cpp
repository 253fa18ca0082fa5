// A thin kernel in front of each CPU kernel, which follows the host tensors that have no contents.

#include <ATen/ATen.h>
#include <ATen/ops/zeros_like_native.h>

#include "device/dispatch/operation.h"
#include "device/dispatch/quiet.h"
#include "device/dispatch/shapes.h"
#include "device/memory/host_ledger.h"
#include "device/session.h"
#include "device/values/host_tensors.h"

namespace dryfit::device {
namespace {

using torch::jit::Stack;

struct HostInputs {
  std::optional<Contents> worst;
  bool has_large_unknown = false;

  void add(const at::Tensor& tensor) {
    const std::optional<Contents> contents =
        tensor.is_cpu() && tensor.has_storage() ? host_contents_of(tensor.storage()) : std::nullopt;
    worst = std::max(worst, contents);
    has_large_unknown |= contents >= Contents::unknown && tensor.numel() >= kLargeHostBytes / tensor.element_size();
  }
};

at::Tensor unfilled_like(const at::Tensor& model) {
  at::Tensor tensor = at::empty_like(model, model.options().device(c10::kCPU));
  if (tensor.has_storage()) count_on_host(tensor.storage());
  // Small results get read, so they hold the same guesses as on the GPU. Zero is a valid index into anything.
  if (std::cmp_less(tensor.nbytes(), kLargeHostBytes)) tensor.fill_(tensor.is_floating_point() ? 1 : 0);
  return tensor;
}

class HostKernel final : public c10::OperatorKernel {
 public:
  HostKernel(const c10::OperatorHandle& handle, c10::SafeKernelFunction real)
      : operation_(handle, {}, false), real_(std::move(real)) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
    const std::size_t count = handle.schema().arguments().size();
    HostInputs inputs;
    for (const c10::IValue& argument :
         PlainDispatch::active() ? c10::ArrayRef<c10::IValue>() : torch::jit::last(*stack, count)) {
      for_each_tensor(argument, [&](const at::Tensor& tensor) { inputs.add(tensor); });
    }
    if (!inputs.worst) {
      real_.callBoxed(handle, keys, stack);
      return;
    }
    const Stack arguments(stack->end() - static_cast<std::ptrdiff_t>(count), stack->end());
    // The program can see made-up values in new results, or in memory that NumPy shares, but not in a filled weight.
    bool can_be_seen = operation_.written.empty();
    for (const std::size_t index : operation_.written) {
      for_each_tensor(arguments[index], [&](const at::Tensor& tensor) {
        can_be_seen |= tensor.has_storage() && !tensor.storage().resizable();
      });
    }
    if (can_be_seen && inputs.worst != Contents::known) note_made_up_value();
    note_optimizers_work(arguments);
    const auto taint = [&](const at::Tensor& tensor) { set_host_contents(tensor, *inputs.worst); };
    // Two thin matrices make a large one, as when LoRA's adapters are merged.
    if (operation_.name == "mm" && inputs.worst >= Contents::unknown) {
      const auto [left, right] = std::pair(arguments[0].toTensor(), arguments[1].toTensor());
      inputs.has_large_unknown |=
          left.dim() == 2 && right.dim() == 2 && left.size(0) * right.size(1) >= kLargeHostBytes;
    }
    if (std::optional<Stack> results = inputs.has_large_unknown ? without_computing(arguments) : std::nullopt) {
      torch::jit::drop(*stack, count);
      stack->insert(stack->end(), results->begin(), results->end());
    } else {
      real_.callBoxed(handle, keys, stack);
    }
    for (const std::size_t index : operation_.written) for_each_tensor(arguments[index], taint);
    for (const c10::IValue& result : torch::jit::last(*stack, handle.schema().returns().size()))
      for_each_tensor(result, taint);
  }

 private:
  // Smaller tensors are counts and scalars, which the cost of each operation on the GPU already covers.
  void note_optimizers_work(const Stack& arguments) const {
    constexpr double kLeastBytes = 65536;
    const DeviceLock lock;
    if (Session::current() == nullptr || recorder().phase() != Phase::optimizer) return;
    double bytes = 0;
    const auto count = [&](const at::Tensor& tensor) {
      bytes += static_cast<double>(tensor.numel() * tensor.element_size());
    };
    for (const c10::IValue& argument : arguments) for_each_tensor(argument, count);
    if (operation_.in_place) {
      for (const std::size_t index : operation_.written) for_each_tensor(arguments[index], count);
    }
    if (bytes >= kLeastBytes) record_host_work(operation_.name + " on the CPU", bytes);
  }

  // The virtual GPU knows the results' shapes, so the operation runs there, off the record.
  [[nodiscard]] std::optional<Stack> without_computing(const Stack& arguments) const {
    const PlainDispatch plain;
    Stack results;
    for (const c10::IValue& argument : arguments) {
      results.push_back(map_tensors(argument, [](const at::Tensor& tensor) {
        return tensor.dim() == 0 ? tensor : make_tensor(tensor.sizes(), tensor.strides(), tensor.scalar_type());
      }));
    }
    try {
      operation_.handle.callBoxed(results);
    } catch (const std::exception&) {
      return std::nullopt;  // The CPU kernel either manages, or gives the true error.
    }
    for (std::size_t index = 0; index < results.size(); ++index) {
      if (index >= operation_.destinations.size()) {
        results[index] = map_tensors(results[index], unfilled_like);
        continue;
      }
      const at::Tensor& destination = arguments[operation_.destinations[index]].toTensor();
      if (destination.sizes() != results[index].toTensor().sizes())
        destination.resize_(results[index].toTensor().sizes());
      results[index] = destination;
    }
    return results;
  }

  Operation operation_;
  c10::SafeKernelFunction real_;
};

// An offloaded optimizer's state starts as zeros like its weights. Writing them would fill this machine's memory.
at::Tensor zeros_or_optimizer_state(const at::Tensor& model, std::optional<c10::ScalarType> dtype,
                                    std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                                    std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  HostInputs inputs;
  inputs.add(model);
  const auto is_updating = [] {
    const DeviceLock lock;
    return Session::current() != nullptr && recorder().phase() == Phase::optimizer;
  };
  if (!inputs.has_large_unknown || !is_updating())
    return at::native::zeros_like(model, dtype, layout, device, pinned, format);
  at::Tensor state = at::empty_like(model, dtype, layout, device, pinned, format);
  if (state.is_floating_point()) set_host_contents(state, Contents::unknown);
  return state.zero_();
}

bool computes_on_host(const c10::OperatorHandle& handle) {
  const std::string& name = handle.schema().name();
  if (name == "aten::copy_") return handle.schema().overload_name().empty();
  const auto takes_tensors = [](const c10::Argument& argument) {
    return argument.type()->str().find("Tensor") != std::string::npos;
  };
  return name.starts_with("aten::") && handle.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
         !only_changes_metadata(handle) && name != "aten::set_" && name != "aten::resize_" &&
         std::ranges::any_of(handle.schema().arguments(), takes_tensors);
}

}  // namespace

std::vector<c10::RegistrationHandleRAII> register_host_kernels() {
  std::vector<c10::RegistrationHandleRAII> registrations;
  const Quiet quiet;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> handle = dispatcher.findSchema(name);
    if (!handle || !computes_on_host(*handle)) continue;
    auto kernel = std::make_unique<HostKernel>(*handle, handle->getComputedKernelForDispatchKey(c10::DispatchKey::CPU));
    registrations.push_back(dispatcher.registerImpl(name, c10::DispatchKey::CPU,
                                                    c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)),
                                                    std::nullopt, nullptr, "dryfit"));
  }
  registrations.push_back(
      dispatcher.registerImpl({"aten::zeros_like", ""}, c10::DispatchKey::CPU,
                              c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(zeros_or_optimizer_state)),
                              std::nullopt, nullptr, "dryfit"));
  return registrations;
}

}  // namespace dryfit::device
