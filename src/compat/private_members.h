#pragma once

#include <ATen/Context.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

// State that torch keeps private, and that a virtual GPU must put back when it closes.
namespace dryfit::compat {

using InitializationFlags = std::array<c10::once_flag, at::COMPILE_TIME_MAX_DEVICE_TYPES>;
InitializationFlags& initialization_flags(at::Context& context);

using TimerRegistry = std::remove_pointer_t<decltype(c10d::TimerRegistry())>;
using TimerTable = std::unordered_map<c10::DeviceType, TimerRegistry::Creator>;
TimerTable& table_of(TimerRegistry& registry);

}  // namespace dryfit::compat
