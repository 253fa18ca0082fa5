#include "dryfit/measurement.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "dryfit/separate.h"
#include "dryfit/virtual_gpu.h"
#include "measure/case_runner.h"
#include "measure/real_machine.h"
#include "measure/validation.h"
#include "workload/apply_case.h"
#include "workload/torch_errors.h"

namespace dryfit {

void maybe_synchronize(c10::Device device) {
  if (device.is_cpu()) return;
  const c10::impl::VirtualGuardImpl guard(device.type());
  guard.synchronizeDevice(device.has_index() ? device.index() : guard.getDevice().index());
}

bool case_is_pointless(const std::vector<ModelPart>& parts, const std::vector<std::string>& words) {
  const bool names_norms =
      std::ranges::any_of(words, [](const std::string& word) { return word.starts_with("grad_norm_"); });
  return skip_case_check(parts, parse_case(words)) || (names_norms && std::ranges::none_of(parts, is_norm));
}

bool case_is_pointless(const Workload& workload, const std::vector<std::string>& words) {
  std::optional<VirtualGpu> gpu;
  if (VirtualGpu::current() == nullptr) gpu.emplace(VirtualGpuOptions{.memory = "unlimited"});
  return with_plain_errors(workload.name(),
                           [&] { return case_is_pointless(workload.build({}, {at::kCUDA, 0})->parts(), words); });
}

Measurement::Measurement(std::shared_ptr<const Workload> workload, c10::Device device, Options options)
    : workload_(std::move(workload)), device_(find_real_device(device.str())), options_(std::move(options)) {
  validate_measurement(options_, {});
}

void Measurement::set_up(std::string_view gradient_case) {
  Options options = options_;
  if (!gradient_case.empty()) options.gradient_case = gradient_case;
  validate(options);
  runner_.reset();
  with_plain_errors(name(), [&] {
    runner_ = std::make_shared<CaseRunner>(*workload_, options, find_real_device(device_.str()));
    runner_->select(options.gradient_case, options.lean);
  });
}

Model& Measurement::model() const {
  if (!runner_) throw UsageError("There is no model yet. Call set_up first.");
  return runner_->model();
}

CaseRunner& Measurement::warmed_up(std::string_view gradient_case, std::int64_t steps) {
  set_up(gradient_case);
  unused_ = runner_->warm_up(steps);
  return *runner_;
}

Samples RuntimeMeasurement::forward_backward(std::string_view gradient_case, const MeasureOptions& how) {
  validate_measurement({}, how);
  return with_plain_errors(name(), [&] { return warmed_up(gradient_case, how.warmup).time_steps(how); });
}

MeasuredMemory MemoryMeasurement::after_forward(std::string_view gradient_case) {
  return with_plain_errors(name(), [&] { return warmed_up(gradient_case, 1).measure_memory(); });
}

}  // namespace dryfit
