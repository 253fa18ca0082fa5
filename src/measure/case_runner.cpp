#include "measure/case_runner.h"

#include <c10/core/DeviceGuard.h>

#include <unordered_set>

#include "dryfit/measurement.h"
#include "dryfit/units.h"
#include "measure/memory_counter.h"
#include "measure/real_machine.h"
#include "measure/timing.h"
#include "workload/apply_case.h"
#include "workload/saved_bytes.h"

namespace dryfit {
namespace {

void (*interrupt_check)() = [] {};

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

CaseRunner::CaseRunner(const Workload& workload, Options options, c10::Device device)
    : options_(std::move(options)), device_(device) {
  if (!device.is_cpu() && !options_.memory.empty()) {
    throw UsageError("--memory limits a measurement on the CPU only. A GPU has its own limit.");
  }
  options_.optimizer = "none";
  Options without_case = options_;
  without_case.gradient_case.clear();
  without_case.freeze.clear();
  std::optional<MemoryCounter> limit;
  if (device.is_cpu()) limit.emplace(device, free_host_bytes());
  const c10::DeviceGuard on_device(device);
  model_ = prepare_model(workload, without_case, device);
}

void CaseRunner::select(const std::string& gradient_case, bool lean) {
  interrupt_check();
  if (step_) step_->zero_grad();
  step_.reset();
  options_.gradient_case = gradient_case == kOwnCase ? "" : gradient_case;
  options_.lean = lean;
  apply_case(*model_, options_);
  step_ = std::make_unique<TrainingStep>(*model_, options_, device_);
  maybe_synchronize(device_);
}

std::vector<std::string> CaseRunner::warm_up(std::int64_t steps) {
  std::vector<NamedTensor> differentiated = step_->parameters();
  for (const at::Tensor& input : step_->inputs()) differentiated.push_back({"an input", input});
  // The frozen parameters are set apart before the step, because a model may unfreeze some as it runs.
  const auto frozen = std::ranges::stable_partition(differentiated, &at::Tensor::requires_grad, &NamedTensor::tensor);
  step_->zero_grad();
  const MemoryCounter limit(device_, room_bytes());
  for (std::int64_t step = 0; step < steps; ++step) time_step({});
  for (const auto& [name, tensor] : frozen) {
    if (tensor.grad().defined()) throw Error(name + " is frozen but got a gradient, so the model overrides the case.");
  }
  differentiated.erase(frozen.begin(), frozen.end());
  std::vector<std::string> unused;
  for (const auto& [name, tensor] : differentiated) {
    if (!tensor.grad().defined()) unused.push_back(name);
  }
  return unused;
}

double CaseRunner::time_step(const std::function<double()>& clock) {
  interrupt_check();
  const c10::DeviceGuard on_device(device_);
  step_->zero_grad();
  maybe_synchronize(device_);
  const double start = read_clock(clock);
  const at::Tensor loss = step_->forward(step_->inputs());
  step_->backward(loss);
  maybe_synchronize(device_);
  return read_clock(clock) - start;
}

Samples CaseRunner::time_steps(const MeasureOptions& how) {
  Samples seconds;
  while (std::ssize(seconds.samples) < how.repeats) seconds.samples.push_back(time_step(how.clock));
  return seconds;
}

MeasuredMemory CaseRunner::measure_memory() {
  const c10::DeviceGuard on_device(device_);
  MeasuredMemory memory = count_step();
  memory.saved_for_backward_bytes = saved_for_backward_bytes(*step_, device_);
  return memory;
}

// Backward runs too: a tensor that the model keeps would otherwise carry all that was saved into the next count.
std::int64_t CaseRunner::forward_peak_bytes() { return count_step().forward_peak_bytes; }

MeasuredMemory CaseRunner::count_step() {
  const c10::DeviceGuard on_device(device_);
  step_->zero_grad();
  const std::int64_t resident = resident_bytes();
  MemoryCounter counter(device_, room_bytes());
  // Forward may replace some of them, as weight norm and pruning do.
  for (const c10::Storage& storage : resident_storages()) counter.adopt(storage);
  const at::Tensor loss = step_->forward(step_->inputs());
  MeasuredMemory memory = {.forward_peak_bytes = resident + counter.peak_bytes(),
                           .after_forward_bytes = resident + counter.live_bytes()};
  step_->backward(loss);
  memory.peak_bytes = resident + counter.peak_bytes();
  step_->zero_grad();
  return memory;
}

std::int64_t CaseRunner::trainable_parameters() const {
  std::int64_t count = 0;
  for (const auto& [name, tensor] : step_->parameters()) count += tensor.requires_grad() ? tensor.numel() : 0;
  return count;
}

std::vector<c10::Storage> CaseRunner::resident_storages() const {
  std::vector<at::Tensor> tensors = step_->inputs();
  for (const auto& owned : {step_->parameters(), model_->buffers()}) {
    for (const auto& [name, tensor] : owned) tensors.push_back(tensor);
  }
  std::unordered_set<const c10::StorageImpl*> seen;
  std::vector<c10::Storage> storages;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.has_storage() || tensor.device() != device_) continue;
    if (seen.insert(tensor.storage().unsafeGetStorageImpl()).second) storages.push_back(tensor.storage());
  }
  return storages;
}

// Added up rather than read off the allocator, which also holds whatever else the process has made.
std::int64_t CaseRunner::resident_bytes() const {
  const std::int64_t block_bytes = device_.is_cpu() ? 1 : 512;
  std::int64_t bytes = 0;
  for (const c10::Storage& storage : resident_storages()) {
    bytes += round_up(static_cast<std::int64_t>(storage.nbytes()), block_bytes);
  }
  return bytes;
}

std::int64_t CaseRunner::room_bytes() const {
  if (options_.memory.empty()) return free_host_bytes();
  return parse_memory(options_.memory).value_or(std::numeric_limits<std::int64_t>::max()) - resident_bytes();
}

}  // namespace dryfit
