#pragma once

#include <vector>

#include "dryfit/recording.h"

namespace dryfit::command {

/// Makes one Recording of those that the processes of one job have left. Ranks that came out alike are listed once.
Recording gather_ranks(std::vector<Recording> ranks, const Job& asked);

}  // namespace dryfit::command
