#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "dryfit/module_workload.h"
#include "dryfit/study.h"

namespace dryfit {

class CaseRunner;

/// Waits for the device's queued work. The CPU has none.
void maybe_synchronize(c10::Device device);

/// memsave_torch's `skip_case_check`: whether the case leaves nothing to differentiate, or names `grad_norm_*` for a
/// model without norms. A workload is built on a virtual GPU.
bool case_is_pointless(const std::vector<ModelPart>& parts, const std::vector<std::string>& words);
bool case_is_pointless(const Workload& workload, const std::vector<std::string>& words);

/// One model on a real device. A case is written as for `parse_case`; empty stands for the one in Options.
class Measurement {
 public:
  Measurement(std::shared_ptr<const Workload> workload, c10::Device device, Options options = {});

  /// `model_fn()` makes a module, and `loss_fn()` a function of its output and `y`.
  template <typename ModelFactory, typename LossFactory>
  Measurement(ModelFactory model_fn, LossFactory loss_fn, const at::Tensor& x, const at::Tensor& y, c10::Device device,
              Options options = {})
      : Measurement(make_workload("the model",
                                  [=](const Options& /*options*/, c10::Device /*device*/) {
                                    Program program = make_program(model_fn(), {x, y});
                                    program.loss = [loss = loss_fn()](const at::Tensor& output,
                                                                      const std::vector<at::Tensor>& inputs) mutable {
                                      return at::Tensor(loss(output, inputs[1]));
                                    };
                                    return program;
                                  }),
                    device, std::move(options)) {}

  /// Builds the model and its inputs afresh, applies the case and synchronises. Throws SkippedCase.
  void set_up(std::string_view gradient_case = "");
  /// The model of the last `set_up`.
  [[nodiscard]] Model& model() const;
  /// What the last measurement differentiated but left without a gradient.
  [[nodiscard]] const std::vector<std::string>& unused_parameters() const { return unused_; }

 protected:
  CaseRunner& warmed_up(std::string_view gradient_case, std::int64_t steps);
  [[nodiscard]] std::string name() const { return workload_->name(); }

 private:
  std::shared_ptr<const Workload> workload_;
  c10::Device device_;
  Options options_;
  std::shared_ptr<CaseRunner> runner_;
  std::vector<std::string> unused_;
};

class RuntimeMeasurement : public Measurement {
 public:
  using Measurement::Measurement;

  /// Sets up, warms up, and times forward, loss and backward. `how` gives `repeats`, `warmup` and `clock`.
  Samples forward_backward(std::string_view gradient_case = "", const MeasureOptions& how = {});
};

class MemoryMeasurement : public Measurement {
 public:
  using Measurement::Measurement;

  /// Sets up, warms up, and counts the forward pass's peak and what is live after it.
  MeasuredMemory after_forward(std::string_view gradient_case = "");
};

}  // namespace dryfit
