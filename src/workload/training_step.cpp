#include "workload/training_step.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "core/options/option_table.h"
#include "dryfit/error.h"
#include "dryfit/lean.h"
#include "dryfit/units.h"
#include "dryfit/virtual_gpu.h"
#include "workload/apply_case.h"
#include "workload/autocast.h"
#include "workload/step_in_backward.h"

namespace dryfit {
namespace {

constexpr auto kCuda = at::Float32Backend::CUDA;
constexpr auto kMatmul = at::Float32Op::MATMUL;

c10::ScalarType weight_dtype(Precision precision) {
  if (precision == Precision::bf16) return at::kBFloat16;
  return precision == Precision::fp16 ? at::kHalf : at::kFloat;
}

std::optional<c10::ScalarType> autocast_dtype(Precision precision) {
  if (precision == Precision::bf16_mixed) return at::kBFloat16;
  return precision == Precision::fp16_mixed ? std::optional(at::kHalf) : std::nullopt;
}

// A model function that ignores a size would otherwise be reported as if it had used it.
void check_sizes_were_used(const Workload& workload, const Options& options, const ModelFacts& facts) {
  const auto refuse = [&](std::string_view option, std::string_view fix) {
    throw UsageError(fmt::format("--{} does not apply to {}. {}.", option, workload.name(), fix));
  };
  if (options.batch != 1 && !facts.batch) refuse("batch", "Its inputs are fixed; use a function that takes `batch`");
  if (options.seq && !facts.seq) refuse("seq", "It takes no sequence length; drop the option");
  if (!options.input.empty() && facts.input.empty()) refuse("input", "It makes its own inputs; drop the option");
}

}  // namespace

void Model::apply_technique(const std::string& name, const std::string& /*value*/) {
  throw UsageError(fmt::format("This model does not support --{}. Drop it, or use a Python model.", name));
}

std::unique_ptr<Model> prepare_model(const Workload& workload, const Options& options, c10::Device device) {
  validate(options);
  std::unique_ptr<Model> model = workload.build(options, device);
  check_sizes_were_used(workload, options, model->facts());
  if (const Precision precision = parse_precision(options.precision); precision != Precision::own) {
    model->cast(weight_dtype(precision));
  }
  for (const Option& option : option_table()) {
    if (option.role == OptionRole::technique && !option.is_default(options))
      model->apply_technique(option.name, option.text(options).value_or(""));
  }
  model->set_training(!options.inference);
  if (options.norm_eval) put_norms_in_eval(*model);
  apply_case(*model, options);
  if (const std::string kind = parallel_kind(options); !kind.empty()) {
    if (VirtualGpu::current() == nullptr)
      throw UsageError("--world-size is for predictions. Launch a real job with torchrun.");
    model->parallelize(kind, autocast_dtype(parse_precision(options.precision)));
  }
  return model;
}

TrainingStep::TrainingStep(Model& model, const Options& options, c10::Device device)
    : model_(model),
      options_(options),
      device_(device),
      parameters_(model.parameters()),
      inputs_(model.inputs()),
      optimizer_(options, model, parameters_) {
  const Precision precision = parse_precision(options.precision);
  autocast_ = autocast_dtype(precision);
  if (precision == Precision::fp16_mixed && !options.inference) scaler_.emplace(device);
  if (precision == Precision::tf32) {
    outer_matmul_precision_ = at::globalContext().float32Precision(kCuda, kMatmul);
    at::globalContext().setFloat32Precision(kCuda, kMatmul, at::Float32Precision::TF32);
  }
}

TrainingStep::~TrainingStep() {
  if (outer_matmul_precision_) at::globalContext().setFloat32Precision(kCuda, kMatmul, *outer_matmul_precision_);
}

void TrainingStep::run(const std::function<void(Phase)>& entering) {
  if (options_.inference) {
    entering(Phase::forward);
    const at::NoGradGuard no_gradients;
    const Autocast autocast(device_.type(), autocast_);
    model_.predict(inputs_);
    return;
  }
  zero_grad();
  std::optional<StepInBackward> updates;
  if (options_.step_in_backward) updates.emplace(optimizer_, entering);
  for (std::int64_t micro_batch = 0; micro_batch < options_.accumulate; ++micro_batch) {
    entering(Phase::forward);
    const at::Tensor loss = forward(inputs_);
    entering(Phase::backward);
    backward(loss);
  }
  if (updates) return;
  entering(Phase::optimizer);
  update();
}

void TrainingStep::zero_grad() {
  for (auto& [name, parameter] : parameters_) parameter.mutable_grad().reset();
  for (at::Tensor& input : inputs_) {
    if (input.requires_grad()) input.mutable_grad().reset();
  }
}

at::Tensor TrainingStep::forward(const std::vector<at::Tensor>& inputs) {
  const at::AutoGradMode with_gradients(true);
  const Lean lean(options_.lean);
  const Autocast autocast(device_.type(), autocast_);
  at::Tensor loss = model_.loss(inputs);
  if (loss.numel() != 1) {
    throw UsageError(
        fmt::format("The loss has shape {}, but backward needs one number. Reduce it with .mean() or .sum().",
                    format_shape(loss.sizes().vec())));
  }
  if (!loss.requires_grad()) {
    throw SkippedCase(
        "Nothing that the loss depends on needs a gradient, so there is no backward pass. Unfreeze a "
        "parameter, or use --inference.");
  }
  return loss;
}

void TrainingStep::backward(const at::Tensor& loss) {
  const at::AutoGradMode with_gradients(true);
  const Lean lean(options_.lean);  // For what checkpointing recomputes.
  const at::Tensor share = options_.accumulate > 1 ? loss / options_.accumulate : loss;
  model_.backward(scaler_ ? scaler_->scale(share) : share);
}

void TrainingStep::update() {
  if (optimizer_.slots().empty()) return;
  if (!scaler_ || scaler_->unscale(parameters_)) optimizer_.update();
}

}  // namespace dryfit
