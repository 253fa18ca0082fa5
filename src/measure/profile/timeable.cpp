#include "dryfit/timeable.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/Type.h>
#include <fmt/format.h>

#include <atomic>
#include <cmath>

#include "dryfit/error.h"
#include "dryfit/virtual_gpu.h"
#include "measure/profile/scheduled_profiler.h"
#include "workload/torch_errors.h"

namespace dryfit {
namespace {

std::atomic<bool> timing_now = false;

constexpr const char* kAlreadyRunning =
    "A profiler is already running, and torch allows only one. Let it finish first.";

void check_can_profile() {
  if (VirtualGpu::current() != nullptr) {
    throw UsageError("A profile measures real work, so it cannot be taken on the virtual GPU. Close that first.");
  }
  if (torch::profiler::impl::profilerEnabled()) throw UsageError(kAlreadyRunning);
}

std::string class_name(const Timeable& timeable) {
  const std::string name = c10::demangle(typeid(timeable).name());
  return name.substr(name.rfind(':', name.find('<')) + 1);
}

void mark_frontend_modules(const ProfilerArgs& args, bool marking) {
  if (args.with_modules && profile_frontend().mark_modules) profile_frontend().mark_modules(marking);
}

Profile run_profiled(Timeable& timeable, const std::string& name, const ProfilerArgs& args) {
  const auto profiler = std::make_shared<profiling::ScheduledProfiler>(name, args);
  std::optional<Profile> profile;
  std::exception_ptr failure;
  const auto attempt = [&](const auto& work) {
    try {
      work();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  };
  attempt([&] {
    timeable.set_up();
    mark_frontend_modules(args, true);
    profiler->start();
    timeable.run(*profiler);
    profile = profiler->finish();
  });
  attempt([&] { profiler->stop(); });
  attempt([&] { mark_frontend_modules(args, false); });
  attempt([&] { timeable.tear_down(); });
  if (failure) std::rethrow_exception(failure);
  profile->assumptions.insert(profile->assumptions.end(), timeable.assumptions.begin(), timeable.assumptions.end());
  return *std::move(profile);
}

}  // namespace

std::shared_ptr<RunningProfiler> start_profiler(std::string name, ProfilerArgs args) {
  check_can_profile();
  auto profiler = std::make_shared<profiling::ScheduledProfiler>(std::move(name), std::move(args));
  profiler->start();
  return profiler;
}

Timeable::Timeable(double param_scale) : param_scale_(param_scale) {
  if (!(param_scale > 0) || !std::isfinite(param_scale)) {
    throw UsageError(fmt::format("param_scale must be a positive number, but is {}.", param_scale));
  }
}

std::int64_t Timeable::scaled(std::int64_t size) const {
  // 1.1 times 100 is a hair over 110 in binary.
  const double exact = std::ceil(static_cast<double>(size) * param_scale_ * (1 - 1e-14));
  if (std::abs(exact) >= 0x1p63) {
    throw UsageError(
        fmt::format("{} times param_scale {} overflows a size. Give a smaller scale.", size, param_scale_));
  }
  return static_cast<std::int64_t>(exact);
}

ProfilerArgs Timeable::get_profiler_args(const std::optional<std::filesystem::path>& log_dir, bool record_shapes,
                                         bool profile_memory, bool with_stack) const {
  return {
      .log_dir = log_dir, .record_shapes = record_shapes, .profile_memory = profile_memory, .with_stack = with_stack};
}

Profile Timeable::time(const std::optional<std::filesystem::path>& log_dir, bool record_shapes, bool profile_memory,
                       bool with_stack, bool with_modules) {
  ProfilerArgs args = get_profiler_args(log_dir, record_shapes, profile_memory, with_stack);
  args.with_modules |= with_modules;
  check_can_profile();
  if (timing_now.exchange(true)) throw UsageError(kAlreadyRunning);
  const auto release = c10::make_scope_exit([] { timing_now = false; });
  const std::string title = name.empty() ? class_name(*this) : name;
  return with_plain_errors(title, [&] { return run_profiled(*this, title, args); });
}

TrainingTimeable::TrainingTimeable(double param_scale, Schedule schedule) : Timeable(param_scale), schedule(schedule) {
  validate(schedule);
}

ProfilerArgs TrainingTimeable::get_profiler_args(const std::optional<std::filesystem::path>& log_dir,
                                                 bool record_shapes, bool profile_memory, bool with_stack) const {
  ProfilerArgs args = Timeable::get_profiler_args(log_dir, record_shapes, profile_memory, with_stack);
  args.schedule = schedule;
  return args;
}

ProfileFrontend& profile_frontend() {
  // Never destroyed: it may hold objects of an interpreter that has already gone.
  static auto* const frontend = new ProfileFrontend();
  return *frontend;
}

}  // namespace dryfit
