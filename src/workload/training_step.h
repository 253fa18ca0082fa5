#pragma once

#include <ATen/Context.h>

#include <functional>
#include <memory>
#include <optional>

#include "dryfit/recording.h"
#include "dryfit/workload.h"
#include "workload/gradient_scaler.h"
#include "workload/optimizer.h"

namespace dryfit {

/// Builds a workload's model and applies the options that change it: precision, LoRA, checkpointing, mode and case.
std::unique_ptr<Model> prepare_model(const Workload& workload, const Options& options, c10::Device device);

/// One step of a prepared model, on any device: zero_grad, then forward, loss and backward per micro-batch, then
/// update.
class TrainingStep {
 public:
  TrainingStep(Model& model, const Options& options, c10::Device device);
  TrainingStep(const TrainingStep&) = delete;
  TrainingStep& operator=(const TrainingStep&) = delete;
  ~TrainingStep();

  /// `entering` is told of each phase before it starts.
  void run(const std::function<void(Phase)>& entering = [](Phase /*phase*/) {});

  void zero_grad();
  /// Forward and loss, under autocast where the precision is mixed.
  at::Tensor forward(const std::vector<at::Tensor>& inputs);
  void backward(const at::Tensor& loss);
  void update();

  [[nodiscard]] Model& model() const { return model_; }
  [[nodiscard]] const std::vector<NamedTensor>& parameters() const { return parameters_; }
  [[nodiscard]] const std::vector<at::Tensor>& inputs() const { return inputs_; }
  [[nodiscard]] const Optimizer& optimizer() const { return optimizer_; }

 private:
  Model& model_;
  Options options_;
  c10::Device device_;
  std::vector<NamedTensor> parameters_;
  std::vector<at::Tensor> inputs_;
  Optimizer optimizer_;
  std::optional<c10::ScalarType> autocast_;
  std::optional<GradientScaler> scaler_;
  std::optional<at::Float32Precision> outer_matmul_precision_;
};

}  // namespace dryfit
