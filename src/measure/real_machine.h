#pragma once

#include <c10/core/Device.h>

#include <string>
#include <vector>

#include "dryfit/study.h"

namespace dryfit {

/// Reads "cpu", "cuda" or "cuda:N", or picks a GPU if there is one. Refuses a device that is absent or virtual.
c10::Device find_real_device(const std::string& name);

/// The device and the versions, to stamp results with.
Study::Facts describe_real_machine(c10::Device device);

/// The same in a few words.
std::string describe_device(c10::Device device);

/// For code that is not told its device: the GPUs that torch has started in this process, and waiting for them all.
std::vector<c10::Device> gpus_in_use();
void synchronize_gpus();

/// What this process can still take before Linux, or its container, runs out.
std::int64_t free_host_bytes();

}  // namespace dryfit
