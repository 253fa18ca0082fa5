#pragma once

#include <string>

namespace dryfit {

/// An installed copy of plotly.js, gzipped and in base64. Throws Error, with the fix, if there is none.
std::string packed_plotly();

}  // namespace dryfit
