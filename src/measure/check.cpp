#include "dryfit/check.h"

#include <ATen/Context.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "dryfit/estimate.h"
#include "dryfit/registry.h"
#include "measure/real_machine.h"
#include "measure/real_steps.h"
#include "workload/torch_errors.h"
#include "workload/training_step.h"

namespace dryfit {
namespace {

RealRun run_for_real(const Workload& workload, const Options& options, c10::Device device) {
  RealSteps steps(options.steps.value());
  std::string failure;
  try {
    const std::unique_ptr<Model> model = prepare_model(workload, options, device);
    // An estimate leaves out initialising and casting.
    c10::getDeviceAllocator(at::kCUDA)->emptyCache();
    c10::getDeviceAllocator(at::kCUDA)->resetPeakStats(device.index());
    TrainingStep step(*model, options, device);
    while (!steps.is_done()) {
      step.run();
      steps.end_step();
    }
  } catch (const std::exception& error) {
    // torch's allocator, the runtime, and cuBLAS or cuDNN each have their own words for it.
    const auto says = [&](const char* words) {
      return std::string_view(error.what()).find(words) != std::string_view::npos;
    };
    if (!says("CUDA out of memory") && !says("CUDA error: out of memory") && !says("_ALLOC_FAILED")) throw;
    failure = "The real GPU ran out of memory.";
  }
  RealRun run = steps.finish();
  run.failure = failure;
  return run;
}

}  // namespace

Estimate check(std::string_view model, const Options& options) {
  if (options.job.world_size > 1) {
    throw UsageError("A MODEL is checked on one GPU. For several, check a launch line: dryfit check -- torchrun ...");
  }
  if (options.allocator) {
    throw UsageError("The real GPU takes its allocator's settings from PYTORCH_ALLOC_CONF. Set that, for both.");
  }
  machine_gpu();
  if (!at::hasCUDA())
    throw UsageError("This torch cannot use the machine's GPU. Install a CUDA build that suits the driver.");
  Options both = options;
  both.steps = options.steps.value_or(kCheckedSteps);
  auto recording = std::make_shared<Recording>(*estimate(model, both).recording);
  const std::shared_ptr<const Workload> workload = find_workload(model);
  recording->real_run =
      with_plain_errors(workload->name(), [&] { return run_for_real(*workload, both, find_real_device("cuda")); });
  return summarize(std::move(recording));
}

}  // namespace dryfit
