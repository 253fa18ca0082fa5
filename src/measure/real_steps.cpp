#include "measure/real_steps.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "dryfit/timeable.h"
#include "measure/real_machine.h"

namespace dryfit {
namespace {

constexpr std::int64_t kUntimedSteps = 3;   // They load kernels, compile, tune and fill the allocator's cache.
constexpr std::int64_t kProfiledSteps = 2;  // The first only warms the profiler up.
// Some versions of torch name it BACKEND_DEFAULT, and later ones TIMING.
constexpr auto kTimedEvent = static_cast<c10::EventFlag>(1);

}  // namespace

RealSteps::~RealSteps() {
  if (profiler_) profiler_->stop();
}

bool RealSteps::is_done() const { return ended_ >= steps_ + kProfiledSteps; }

void RealSteps::end_step() {
  if (is_done() || gpus_in_use().empty()) return;
  ++ended_;
  if (ended_ >= kUntimedSteps && ended_ <= steps_) {  // Waiting here would keep the host from running ahead.
    const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
    step_ends_.emplace_back(at::kCUDA, kTimedEvent).record(cuda.getStream(cuda.getDevice()));
  }
  if (ended_ == steps_) {
    read_memory();
    profiler_ = start_profiler("check", {.schedule = Schedule{.wait = 0, .warmup = 1, .active = 1, .repeat = 1},
                                         .record_shapes = false,
                                         .profile_memory = false});
  } else if (profiler_) {
    profiler_->step();
  }
  if (!is_done()) return;
  for (const ProfiledOperation& operation : profiler_->finish().operations()) {
    if (operation.device_seconds > 0) run_.operation_seconds.emplace_back(operation.name, operation.device_seconds);
  }
  std::exchange(profiler_, nullptr)->stop();
}

void RealSteps::read_memory() {
  constexpr auto kAll = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  const c10::Device device = find_real_device("cuda");
  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(at::kCUDA);
  const c10::CachingDeviceAllocator::DeviceStats stats = allocator.getDeviceStats(device.index());
  const auto [free_bytes, total_bytes] = allocator.getMemoryInfo(device.index());
  run_.steps = ended_;
  run_.peak_allocated_bytes = stats.allocated_bytes[kAll].peak;
  run_.peak_reserved_bytes = stats.reserved_bytes[kAll].peak;
  run_.context_bytes = static_cast<std::int64_t>(total_bytes - free_bytes) - stats.reserved_bytes[kAll].current;
  run_.machine = describe_real_machine(device);
}

RealRun RealSteps::finish() {
  if (profiler_) std::exchange(profiler_, nullptr)->stop();
  if (gpus_in_use().empty()) return run_;
  if (ended_ < steps_) read_memory();
  synchronize_gpus();
  for (; step_ends_.size() > 1; step_ends_.pop_front()) {
    run_.step_seconds.push_back(step_ends_[0].elapsedTime(step_ends_[1]) / 1000);
  }
  return run_;
}

}  // namespace dryfit
