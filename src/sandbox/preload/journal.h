#pragma once

#include "sandbox/preload/redirected.h"

namespace dryfit::preload {

/// Adds to the journal, from which dryfit learns what it may cache and what that depends on. See contract.h.
void record_use(int folder, const char* path, Use use);

}  // namespace dryfit::preload
