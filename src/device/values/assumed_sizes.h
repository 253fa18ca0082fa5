#pragma once

#include <string_view>

#include "device/dispatch/operation.h"

// Where a shape needs real data, it is assumed. The tensors that take their size from it are marked, so that a report
// can say how much of the peak rests on the assumption, and how much more a real run could need.
namespace dryfit::device {

/// The call's results have `count` entries, where a real run's have at most `most`. Call it before making them.
void assume_size(Invocation& invocation, std::string_view text, std::int64_t count, std::int64_t most);

/// Marks those outputs of a finished call that have an assumed size, its own or an input's.
void follow_assumed_sizes(const Invocation& invocation);

/// For a call that has just run out of memory.
void blame_assumed_size(const Invocation& invocation);

}  // namespace dryfit::device
