#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "device/hooks/installation.h"
#include "dryfit/recording.h"

// Compiled extensions, whose host code really runs on the virtual driver.
namespace dryfit::device {

/// Only a command's processes have it.
bool has_virtual_driver();
/// Whether some library has asked for what it lacks.
bool driver_has_refused();
void install_driver_host(Installation& installation);

/// Until it is taken back, this is the work of this thread's calls of extensions.
void state_work(std::optional<Work> work);

/// Runs `call`, which returns its results, and records what it launched as one kernel. Throws if it needed something
/// that the driver lacks.
void call_extension(const std::string& name, const std::vector<at::Tensor>& arguments,
                    const std::function<std::vector<at::Tensor>()>& call);

}  // namespace dryfit::device
