#pragma once

#include <array>

#include "dryfit/version.h"

namespace dryfit::compat {

/// The versions of the libraries that come with a torch's default wheel.
struct Libraries {
  int torch_minor;
  int cuda;
  int cudnn;
};

inline constexpr std::array kLibraries = {Libraries{11, 13000, 91900}, Libraries{12, 13000, 92000},
                                          Libraries{13, 13000, 92000}, Libraries{14, 13000, 92400},
                                          Libraries{15, 13020, 92600}, Libraries{16, 13020, 92801}};
inline constexpr Libraries kOurLibraries = kLibraries.at(DRYFIT_TORCH_MINOR - kLibraries.front().torch_minor);

}  // namespace dryfit::compat
