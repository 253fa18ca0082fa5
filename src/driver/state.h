#pragma once

#include <cstddef>
#include <string>

#include "driver/contract.h"

#define DRYFIT_ENTRY extern "C" __attribute__((visibility("default")))

// NVML and nvidia-smi ask libcuda.so.1 for these.
DRYFIT_ENTRY const dryfit::driver::Card* dryfit_driver_card();
DRYFIT_ENTRY std::int64_t dryfit_driver_free_bytes(int index);

namespace dryfit::driver {

/// The runtime and the driver number these alike.
enum Status : std::uint16_t {
  success = 0,
  out_of_memory = 2,
  no_device = 100,
  invalid_device = 101,
  not_supported = 801
};

inline constexpr int kCudaVersion = 13020;
inline constexpr const char* kDriverVersion = "595.00";

inline const Card& card() { return *dryfit_driver_card(); }
inline bool exists(int index) { return index >= 0 && index < card().count; }
inline std::string uuid_of(int index) { return "GPU-00000000-0000-0000-0000-" + std::to_string(100000000000 + index); }
inline std::string bus_of(int index) { return "00000000:" + std::to_string(10 + index) + ":00.0"; }

/// Does nothing, and has no memory, while no virtual GPU is open.
const Host& host();
/// Tells the Host of a call that is not modelled, and of the library that made it.
int refuse(const char* call);
/// By the numbers of CUdevice_attribute. 0 for one that bears on neither memory nor the choice of a kernel.
int attribute_of(int attribute, int index);
int resident_blocks(int block_threads, std::size_t shared_bytes);
/// A new one each time, since torch keys its pools on them.
void* new_handle();

template <typename Result, typename Value>
int answer(Result* result, Value value) {
  if (result != nullptr) *result = static_cast<Result>(value);
  return success;
}

}  // namespace dryfit::driver
