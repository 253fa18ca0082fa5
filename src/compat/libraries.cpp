// The libraries that come with each torch's default wheel.

#include <array>

#include "dryfit/version.h"
#include "dryfit/virtual_gpu.h"

namespace dryfit {
namespace {

struct Libraries {
  int torch_minor;
  int cuda;
  int cudnn;
};

constexpr std::array kLibraries = {Libraries{11, 13000, 91900}, Libraries{12, 13000, 92000},
                                   Libraries{13, 13000, 92000}, Libraries{14, 13000, 92400},
                                   Libraries{15, 13020, 92600}, Libraries{16, 13020, 92801}};
constexpr Libraries kOurs = kLibraries.at(DRYFIT_TORCH_MINOR - kLibraries.front().torch_minor);

}  // namespace

int cuda_version() { return kOurs.cuda; }
int cudnn_version() { return kOurs.cudnn; }

}  // namespace dryfit
