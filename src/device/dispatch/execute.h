#pragma once

#include "device/dispatch/operation.h"
#include "dryfit/kernel.h"

namespace dryfit::device {

/// Runs an operation on the virtual GPU: checks it, applies its rule, follows its values and records it.
void execute(Operation& operation, torch::jit::Stack& stack);

/// The kernel's entry in the Recording, with whatever its Work left out filled in.
Index signature_of(const Kernel& kernel);

/// For a rule whose kernel runs on another stream than the current one.
void record(const Invocation& invocation, Index stream);

}  // namespace dryfit::device
