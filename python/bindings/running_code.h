#pragma once

#include <functional>
#include <memory>

#include "bindings.h"
#include "steps/loops.h"

// What only the interpreter knows of the running script: where it is, what has run, and how long its loops are. Only
// the code of the user and of libraries counts, and not Python's, torch's or ours.
namespace dryfit::python {

/// The same number whenever the same lines are running.
std::uint64_t running_place();

/// Counts the running instructions among those that have been seen to run.
void note_running_code();

/// From now on, until the result goes, this thread's loops over ranges are given to `on_loop`.
std::shared_ptr<void> watch_ranges(std::function<void(std::shared_ptr<steps::Loop>)> on_loop);

}  // namespace dryfit::python
