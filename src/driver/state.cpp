#include "driver/state.h"

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string_view>

namespace dryfit::driver {
namespace {

constexpr Host kNoHost = {.current_device = [] { return 0; },
                          .select_device = [](int) {},
                          .allocate = [](std::int64_t, bool) -> void* { return nullptr; },
                          .release = [](void*) {},
                          .free_bytes = [](int) { return card().memory_bytes; },
                          .launch = [](const Product&) {},
                          .read_back = [] {},
                          .use_blas = [] {},
                          .synchronize = [] {},
                          .refuse = [](const char*, const char*) {}};
std::atomic<const Host*> attached = &kNoHost;

std::string variable(const char* name) {
  const char* const text = std::getenv(name);
  return text == nullptr ? "" : text;
}

Card read_card() {
  Card read;
  std::ifstream file(variable("DRYFIT_RUN_FOLDER") + "/" + kCardFile);
  file.getline(static_cast<char*>(read.name), sizeof read.name);
  file >> read.count >> read.major >> read.minor >> read.multiprocessors >> read.threads_per_multiprocessor >>
      read.shared_bytes >> read.memory_bytes >> read.l2_cache_bytes >> read.clock_khz >> read.memory_clock_khz >>
      read.power_limit_watts >> read.nvlinks;
  // A launcher's sizes come before those that dryfit was given.
  std::array<int, 4> job{};  // Ranks, GPUs a node, this rank, and the GPUs of a process.
  if (std::istringstream(variable("DRYFIT_RUN_JOB")) >> job[0] >> job[1] >> job[2] >> job[3])
    read.count = std::max(std::min(job[0], job[1]), job[3]);
  return read;
}

}  // namespace

const Host& host() { return *attached; }

// NVIDIA's own libraries come here on behalf of one of their functions, so that is the call to name.
int refuse(const char* call) {
  std::array<void*, 64> frames{};
  const int count = backtrace(frames.data(), frames.size());
  const char* library = "";
  for (int index = 0; index < count; ++index) {
    Dl_info place{};
    if (dladdr(frames.at(index), &place) == 0) continue;
    const std::string_view path = library = place.dli_fname;
    const std::string_view file = path.substr(path.rfind('/') + 1);
    if (file.starts_with("libnvrtc")) return not_supported;  // It does without.
    const bool is_nvidias = file.starts_with("libcu") || file.starts_with("libnccl") || file.starts_with("libnv");
    if (is_nvidias && place.dli_sname != nullptr && !file.starts_with("libcuda.")) call = place.dli_sname;
    if (!is_nvidias && !file.starts_with("libc.") && !file.starts_with("libpthread")) break;
  }
  host().refuse(call, library);
  return not_supported;
}

int attribute_of(int attribute, int index) {
  const Card& own = card();
  const int reserved_shared = own.major >= 8 ? 1024 : 0;
  const int shared = static_cast<int>(own.shared_bytes);
  const std::array<std::array<int, 2>, 30> values = {{
      {1, 1024},  // Threads in a block, and along its three sides.
      {2, 1024},
      {3, 1024},
      {4, 64},
      {5, 2147483647},  // The sides of a grid.
      {6, 65535},
      {7, 65535},
      {8, 48 << 10},                                               // Shared memory of a block,
      {97, own.major >= 7 ? shared - reserved_shared : 48 << 10},  // the most that it can ask for,
      {81, shared},
      {111, reserved_shared},
      {9, 64 << 10},  // Constant memory.
      {10, 32},       // Threads in a warp.
      {12, 65536},    // Registers of a block and of a multiprocessor.
      {82, 65536},
      {13, own.clock_khz},
      {16, own.multiprocessors},
      {33, 16 + index},  // The PCI bus.
      {36, own.memory_clock_khz},
      {37, kBusBits},
      {38, static_cast<int>(own.l2_cache_bytes)},
      {39, own.threads_per_multiprocessor},
      {75, own.major},
      {76, own.minor},
      {106, own.threads_per_multiprocessor == 2048 ? 32 : 16},  // Blocks on a multiprocessor.
      {41, 1},  // It has unified addresses, cooperative launches, virtual memory and pools.
      {95, 1},
      {102, 1},
      {115, 1},
      {120, own.major >= 9 ? 1 : 0},  // Clusters.
  }};
  const auto* const found = std::ranges::find(values, attribute, [](const auto& each) { return each[0]; });
  return found == values.end() ? 0 : (*found)[1];
}

// A kernel's registers are unknown, so only its threads and its shared memory limit this.
int resident_blocks(int block_threads, std::size_t shared_bytes) {
  const int by_threads = card().threads_per_multiprocessor / std::max(block_threads, 1);
  const auto by_shared = static_cast<int>(card().shared_bytes / std::max<std::size_t>(shared_bytes, 1));
  return std::max(1, std::min({by_threads, by_shared, attribute_of(106, 0)}));
}

void* new_handle() {
  static std::atomic<std::uintptr_t> next = 0x1000;
  return reinterpret_cast<void*>(next += 0x100);  // NOLINT(performance-no-int-to-ptr)
}

DRYFIT_ENTRY void dryfit_driver_attach(const Host* host) { attached = host == nullptr ? &kNoHost : host; }
DRYFIT_ENTRY std::int64_t dryfit_driver_free_bytes(int index) { return host().free_bytes(index); }

DRYFIT_ENTRY const Card* dryfit_driver_card() {
  static const Card read = read_card();
  return &read;
}

}  // namespace dryfit::driver
