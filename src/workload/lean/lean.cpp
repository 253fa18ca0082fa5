// Each operation here runs torch's own autograd kernel, and then takes from its node what backward will not read.

#include "dryfit/lean.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/library.h>

#include <atomic>

#include "workload/lean/saved_tensors.h"

namespace dryfit {
namespace lean {
namespace {

namespace generated = torch::autograd::generated;
using Arguments = c10::ArrayRef<c10::IValue>;
using torch::autograd::Node;

std::atomic<int> open_guards = 0;

void trim_convolution(generated::ConvolutionBackward0& node) {
  if (!node.should_compute_output(1)) keep_shape_only(node.input_);
  if (!node.should_compute_output(0)) keep_shape_only(node.weight_);
}

template <typename Backward>
void trim_batch_norm(Backward& node) {
  if (!node.training && !node.should_compute_output(1)) keep_shape_only(node.input_);
}

void trim_relu(generated::ReluBackward0& node) { keep_until_alone(node.result_); }

template <typename Backward>
void trim_self(Backward& node) {
  keep_shape_only(node.self_);
}

template <typename Backward, void (*kTrim)(Backward&) = trim_self<Backward>>
void trim_node(Node* node) {
  if (auto* backward = dynamic_cast<Backward*>(node)) kTrim(*backward);
}

// The least that an operation allocates. Arguments have not been checked yet, so these must not throw.
std::int64_t no_bytes(Arguments /*arguments*/) { return 0; }

std::int64_t input_bytes(Arguments arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  return input.numel() * input.element_size();
}

std::int64_t product_bytes(Arguments arguments) {
  const std::size_t first = arguments.size() > 2 ? 1 : 0;  // addmm starts with its bias.
  const at::Tensor& left = arguments[first].toTensor();
  const at::Tensor& right = arguments[first + 1].toTensor();
  return left.dim() == 2 && right.dim() == 2 ? left.size(0) * right.size(1) * left.element_size() : 0;
}

std::int64_t convolution_bytes(Arguments arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor& weight = arguments[1].toTensor();
  const bool transposed = arguments[6].toBool();
  if (input.dim() < 3 || input.dim() != weight.dim()) return 0;
  std::int64_t bytes = input.element_size() * input.size(0) * weight.size(transposed ? 1 : 0);
  for (std::int64_t dim = 2; dim < input.dim(); ++dim) {
    const auto setting = [&](std::size_t argument) {
      const auto values = arguments[argument].toListRef();
      return values.empty() ? 0 : values[std::min<std::size_t>(dim - 2, values.size() - 1)].toInt();
    };
    const std::int64_t stride = std::max<std::int64_t>(setting(3), 1);
    const std::int64_t growth = 2 * setting(4) - setting(5) * (weight.size(dim) - 1);
    const std::int64_t last = input.size(dim) - 1;
    bytes *= std::max<std::int64_t>(1 + (transposed ? last * stride - growth : (last + growth) / stride), 0);
  }
  return bytes;
}

struct LeanOperation {
  const char* name;
  void (*trim)(Node*);
  std::int64_t (*output_bytes)(Arguments) = no_bytes;
};

std::vector<LeanOperation> lean_operations() {
  using namespace generated;  // NOLINT(google-build-using-namespace)
  return {{"convolution", trim_node<ConvolutionBackward0, trim_convolution>, convolution_bytes},
          {"native_batch_norm", trim_node<NativeBatchNormBackward0, trim_batch_norm>, input_bytes},
          {"cudnn_batch_norm", trim_node<CudnnBatchNormBackward0, trim_batch_norm>, input_bytes},
          {"relu", trim_node<ReluBackward0, trim_relu>, input_bytes},
          {"relu_", trim_node<ReluBackward0, trim_relu>},
          {"max_pool2d_with_indices", trim_node<MaxPool2DWithIndicesBackward0>},
          {"max_pool3d_with_indices", trim_node<MaxPool3DWithIndicesBackward0>},
          {"adaptive_max_pool2d", trim_node<AdaptiveMaxPool2DBackward0>},
          {"avg_pool2d", trim_node<AvgPool2DBackward0>},
          {"_adaptive_avg_pool2d", trim_node<AdaptiveAvgPool2DBackward0>},
          {"reflection_pad1d", trim_node<ReflectionPad1DBackward0>},
          {"reflection_pad2d", trim_node<ReflectionPad2DBackward0>},
          {"reflection_pad3d", trim_node<ReflectionPad3DBackward0>},
          {"replication_pad1d", trim_node<ReplicationPad1DBackward0>},
          {"replication_pad2d", trim_node<ReplicationPad2DBackward0>},
          {"replication_pad3d", trim_node<ReplicationPad3DBackward0>},
          // Products save nothing needless. They are listed so that a model without convolutions gets masks too.
          {"addmm", nullptr, product_bytes},
          {"mm", nullptr, product_bytes}};
}

// An operation in place on a view wraps its node in the base's.
Node* node_of(const at::Tensor& output) {
  if (output.is_view()) {
    const auto* slices = dynamic_cast<const torch::autograd::CopySlices*>(output._base().grad_fn().get());
    if (slices != nullptr) return slices->fn.get();
  }
  return output.grad_fn().get();
}

class LeanKernel final : public c10::OperatorKernel {
 public:
  LeanKernel(LeanOperation operation, c10::SafeKernelFunction stock)
      : operation_(operation), stock_(std::move(stock)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const {
    const bool applies =
        Lean::is_active() && at::GradMode::is_enabled() && is_plain_context() &&
        !keys.has_any(c10::DispatchKeySet({c10::DispatchKey::Python, c10::DispatchKey::Functionalize}));
    if (applies) swap_for_masks(operation_.output_bytes(torch::jit::last(*stack, op.schema().arguments().size())));
    stock_.callBoxed(op, keys, stack);
    if (!applies || operation_.trim == nullptr) return;
    operation_.trim(node_of(torch::jit::last(*stack, op.schema().returns().size())[0].toTensor()));
  }

 private:
  LeanOperation operation_;
  c10::SafeKernelFunction stock_;
};

// Changing the dispatcher is not safe while other threads use it, so this happens once and stays.
torch::Library* install_kernels() {
  auto* library = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const LeanOperation& operation : lean_operations()) {
    const std::string name = std::string("aten::") + operation.name;
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
    for (const c10::DispatchKey key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA}) {
      auto kernel = std::make_unique<LeanKernel>(operation, op.getComputedKernelForDispatchKey(key));
      library->impl(name.c_str(), torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
    }
  }
  return library;
}

}  // namespace
}  // namespace lean

Lean::Lean(bool enabled) : enabled_(enabled) {
  if (!enabled) return;
  [[maybe_unused]] static const torch::Library* const kKernels = lean::install_kernels();
  ++lean::open_guards;
}

Lean::~Lean() {
  if (!enabled_) return;
  --lean::open_guards;
  try {
    if (lean::is_plain_context()) lean::swap_for_masks(0);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): without its mask, an output simply stays.
  }
}

bool Lean::is_active() { return lean::open_guards > 0; }

}  // namespace dryfit
