#pragma once

#include <vector>

#include "base/json.h"
#include "dryfit/recording.h"

namespace dryfit::command {

/// Charges the ranks that ran for what others put on their cards. `tried` has, for each rank that was run or probed,
/// its `rank` and its `visits` as in device/outside/node.h.
void charge_visits(const Json& tried, const std::vector<Recording*>& ranks);

}  // namespace dryfit::command
