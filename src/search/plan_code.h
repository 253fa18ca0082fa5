#pragma once

#include "dryfit/fit.h"
#include "search/evaluator.h"

namespace dryfit {

/// Writes the Python, flags and notes that lead from the `given` run to the `planned` one.
void add_instructions(Plan& plan, const Trial& given, const Trial& planned);

}  // namespace dryfit
