#pragma once

#include "base/json.h"
#include "dryfit/gpu.h"

namespace dryfit {

Json gpu_to_json(const Gpu& gpu);
/// Keys that `object` lacks keep their values from `gpu`.
Gpu gpu_from_json(const Json& object, Gpu gpu = {});

}  // namespace dryfit
