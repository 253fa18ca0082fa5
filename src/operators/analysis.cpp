#include "operators/analysis.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/autograd.h>

#include "base/text.h"
#include "dryfit/error.h"
#include "dryfit/virtual_gpu.h"
#include "operators/algebra.h"
#include "operators/checks.h"
#include "workload/torch_errors.h"

namespace dryfit {
namespace operators {
namespace {

class OwnParameters final : public Parametrisation {
 public:
  explicit OwnParameters(Operator matrix) : matrix_(std::move(matrix)) {}

  [[nodiscard]] Tensors theta_base() const override { return matrix_->parameters(); }
  [[nodiscard]] Operator reconstruct_operator(const Tensors& theta) const override {
    const bool virtually = VirtualGpu::current() != nullptr;
    return rebind(matrix_, theta,
                  virtually ? matrix_->options().device(c10::Device(c10::kCUDA, 0)) : matrix_->options());
  }

 private:
  Operator matrix_;
};

class ChangedOperator final : public Parametrisation {
 public:
  using Reconstruct = std::function<Operator(const Operator&, const Tensors&)>;

  ChangedOperator(const Operator& matrix, Tensors theta, Reconstruct reconstruct)
      : own_(matrix), theta_(std::move(theta)), reconstruct_(std::move(reconstruct)) {
    theta_.insert(theta_.end(), matrix->parameters().begin(), matrix->parameters().end());
  }

  [[nodiscard]] Tensors theta_base() const override { return theta_; }
  [[nodiscard]] std::size_t fixed_count() const override { return own_.theta_base().size(); }
  [[nodiscard]] Operator reconstruct_operator(const Tensors& all) const override {
    const auto boundary = all.end() - static_cast<std::ptrdiff_t>(fixed_count());
    return reconstruct_(own_.reconstruct_operator({boundary, all.end()}), {all.begin(), boundary});
  }

 private:
  OwnParameters own_;
  Tensors theta_;
  Reconstruct reconstruct_;
};

/// Tensors of the same shapes on `device`. Integers are copied, since indices can decide shapes. A tensor that is
/// given twice is made once.
Tensors stand_ins(const Tensors& tensors, c10::Device device) {
  Tensors made;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.layout() != at::kStrided) {
      throw UsageError("An operator's parameters must be dense. Use operators.sparse, or give the values and indices.");
    }
    const auto twin = std::ranges::find_if(tensors, [&](const at::Tensor& other) { return other.is_same(tensor); });
    if (twin - tensors.begin() < std::ssize(made)) {
      made.push_back(at::Tensor(made[twin - tensors.begin()]));
    } else {
      const bool copied = !is_inexact(tensor) && has_values(tensor);
      made.push_back(copied ? tensor.to(device) : at::empty_like(tensor, tensor.options().device(device)));
    }
  }
  return made;
}

Application summing(const Parametrisation& parametrisation, const Tensors& theta, const Method& method,
                    const at::Tensor& vector) {
  return [&parametrisation, theta, method, vector] {
    const at::NoGradGuard no_gradients;
    return Tensors{method(parametrisation.reconstruct_operator(theta), vector).sum()};
  };
}

OperatorMemory read_memory(const Estimate& estimate, std::size_t first_event) {
  const Recording& recording = *estimate.recording;
  OperatorMemory memory{.needed = estimate.memory.needed_bytes, .fits = estimate.fits};
  std::int64_t live = 0;
  for (std::size_t index = 0; index < recording.events.size(); ++index) {
    const Event& event = recording.events[index];
    if (event.kind != EventKind::allocate && event.kind != EventKind::free) continue;
    const Allocation& allocation = recording.allocations[event.subject];
    (allocation.category == Category::workspace ? memory.workspace : live) +=
        event.kind == EventKind::allocate ? allocation.requested_bytes : -allocation.requested_bytes;
    if (index < first_event) memory.argument = live;
    memory.peak = std::max(memory.peak, live);
  }
  memory.output = live - memory.argument;
  memory.temp = memory.peak - live;
  for (const Assumption& assumption : recording.assumptions) memory.assumptions.push_back(assumption.text);
  return memory;
}

OperatorMemory record_memory(const std::string& gpu_name, const std::function<Application(c10::Device)>& prepare) {
  VirtualGpu gpu({.gpu = gpu_name, .overcommit = true});
  Application application;
  gpu.place([&] { application = prepare(gpu.device()); });
  const std::size_t first_event = gpu.recording()->events.size();
  const Tensors outputs = application();
  return read_memory(gpu.estimate(), first_event);
}

OperatorTiming time_of(const Application& application, std::int64_t number, std::int64_t ignore_n) {
  return with_plain_errors("The operator", [&] { return custom_timeit(application, number, ignore_n); });
}

void check_timeable(const at::Tensor& vector) {
  if (has_values(vector)) return;
  throw UsageError("An operator on the meta device or the virtual GPU has no time to measure. Make it on a real one.");
}

}  // namespace

OperatorMemory memory_of(const std::string& gpu, const std::function<Application(c10::Device device)>& prepare) {
  try {
    return with_plain_errors("The operator", [&] { return record_memory(gpu, prepare); });
  } catch (const Error& error) {
    const std::string_view message = error.what();
    if (message.find("cuda:0") == std::string_view::npos || message.find("device") == std::string_view::npos ||
        (message.find("cpu") == std::string_view::npos && message.find("meta") == std::string_view::npos)) {
      throw;
    }
    throw UsageError(fmt::format(
        "Only parameters and theta move to the virtual GPU, so pass captured tensors among them. {}", message));
  }
}

Application applying(const Operator& matrix, const Method& method, const at::Tensor& vector) {
  return [=] {
    const at::NoGradGuard no_gradients;
    return Tensors{method(matrix, vector)};
  };
}

Application differentiating(const Parametrisation& parametrisation, const Tensors& theta, const Method& method,
                            const at::Tensor& vector) {
  return [&parametrisation, theta, method, vector] {
    const at::AutoGradMode with_gradients(true);
    Tensors leaves;
    Tensors wanted;
    for (const at::Tensor& tensor : theta) {
      leaves.push_back(tensor.detach());
      const bool is_fixed = leaves.size() + parametrisation.fixed_count() > theta.size();
      if (is_inexact(tensor) && !is_fixed) wanted.push_back(leaves.back().requires_grad_());
    }
    const at::Tensor given = vector.detach();
    if (wanted.empty()) wanted.push_back(given.requires_grad_());
    const at::Tensor value = method(parametrisation.reconstruct_operator(leaves), given).sum();
    if (!value.requires_grad()) {
      throw UsageError(
          "The output does not depend on theta, so it has no gradient. Use the tensors that are passed in.");
    }
    Tensors outputs = torch::autograd::grad({at::real(value)}, wanted, {}, false, false, /*allow_unused=*/true);
    for (std::size_t index = 0; index < wanted.size(); ++index) {
      if (!outputs[index].defined()) outputs[index] = at::zeros_like(wanted[index]);
    }
    outputs.insert(outputs.begin(), value.detach());
    return outputs;
  };
}

}  // namespace operators

Method::Method(const std::string& name, const SolveOptions& options) {
  validate(options);
  if (name == "mv") function_ = [](const Operator& matrix, const at::Tensor& vector) { return matrix->mv(vector); };
  if (name == "inv") {
    function_ = [options](const Operator& matrix, const at::Tensor& b) { return operators::solve(matrix, b, options); };
  }
  if (!function_) throw UsageError(fmt::format("Unknown method '{}'. The methods are mv and inv.", printable(name)));
}

at::Tensor Method::operator()(const Operator& matrix, const at::Tensor& vector) const {
  at::Tensor output = function_(matrix, vector);
  if (!output.defined()) throw UsageError("A method must return a tensor.");
  return output;
}

std::shared_ptr<const Parametrisation> parametrise(const Operator& matrix) {
  return std::make_shared<operators::OwnParameters>(matrix);
}

std::shared_ptr<const Parametrisation> parametrise(
    const Operator& matrix, Tensors theta,
    std::function<Operator(const Operator& matrix, const Tensors& theta)> reconstruct) {
  return std::make_shared<operators::ChangedOperator>(matrix, std::move(theta), std::move(reconstruct));
}

at::Tensor OperatorAnalysis::make_vector(const Operator& matrix) const {
  return at::ones({matrix->columns()}, matrix->options());
}

OperatorMemory OperatorAnalysis::analyze_memory(const Operator& matrix, const Method& method) const {
  return operators::memory_of(gpu_, [&](c10::Device device) {
    const Operator moved =
        operators::rebind(matrix, operators::stand_ins(matrix->parameters(), device), matrix->options().device(device));
    return operators::applying(moved, method, make_vector(moved));
  });
}

OperatorTiming OperatorAnalysis::analyze_timing(const Operator& matrix, const Method& method, std::int64_t n_samples,
                                                std::int64_t ignore_n) const {
  const at::Tensor vector = make_vector(matrix);
  operators::check_timeable(vector);
  const c10::DeviceGuard on_device(vector.device());
  return operators::time_of(operators::applying(matrix, method, vector), n_samples, ignore_n);
}

WithGradient<OperatorMemory> OperatorAnalysis::analyze_grad_memory(const Parametrisation& parametrisation,
                                                                   const Method& method) const {
  const Tensors base = parametrisation.theta_base();
  const auto memory = [&](const auto& application) {
    return operators::memory_of(gpu_, [&](c10::Device device) {
      const Tensors theta = operators::stand_ins(base, device);
      return application(parametrisation, theta, method, make_vector(parametrisation.reconstruct_operator(theta)));
    });
  };
  return {memory(operators::summing), memory(operators::differentiating)};
}

WithGradient<OperatorTiming> OperatorAnalysis::analyze_grad_timing(const Parametrisation& parametrisation,
                                                                   const Method& method, std::int64_t n_samples,
                                                                   std::int64_t ignore_n) const {
  const Tensors theta = parametrisation.theta_base();
  const at::Tensor vector = make_vector(parametrisation.reconstruct_operator(theta));
  operators::check_timeable(vector);
  const c10::DeviceGuard on_device(vector.device());
  return {operators::time_of(operators::summing(parametrisation, theta, method, vector), n_samples, ignore_n),
          operators::time_of(operators::differentiating(parametrisation, theta, method, vector), n_samples, ignore_n)};
}

ParametrisedGrad OperatorAnalysis::make_memory_parametrised_grad(std::shared_ptr<const Parametrisation> parametrisation,
                                                                 const Method& method) const {
  WithGradient<OperatorMemory> memory = analyze_grad_memory(*parametrisation, method);
  const at::Tensor vector = make_vector(parametrisation->reconstruct_operator(parametrisation->theta_base()));
  return {[parametrisation = std::move(parametrisation), method, vector](const Tensors& theta) {
            const Tensors outputs = operators::differentiating(*parametrisation, theta, method, vector)();
            return std::pair(outputs.front(), Tensors(outputs.begin() + 1, outputs.end()));
          },
          std::move(memory)};
}

}  // namespace dryfit
