// NVML. Its cards are idle, but for the memory that the asking process has taken.

#include <array>
#include <cstdio>

#include "driver/entries.h"

namespace dryfit::driver {
namespace {

constexpr int kInvalidArgument = 2;
constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;

/// A card's index, plus one.
using Handle = std::uintptr_t;
int index_of(Handle handle) { return static_cast<int>(handle) - 1; }

int write(char* text, unsigned length, const std::string& value) {
  std::snprintf(text, length, "%s", value.c_str());
  return success;
}

template <typename Matches>
int find(Handle* handle, const Matches& matches) {
  for (int index = 0; index < card().count; ++index) {
    if (matches(index)) return answer(handle, index + 1);
  }
  return kNotFound;
}

struct Memory {
  std::int64_t total, free, used;
};
struct MemoryV2 {
  unsigned version;
  std::int64_t total, reserved, free, used;
};
struct Pci {
  std::array<char, 16> short_bus;
  std::array<unsigned, 5> numbers;
  std::array<char, 32> bus;
};

}  // namespace

DRYFIT_SUCCEEDS(nvmlInit_v2)
DRYFIT_SUCCEEDS(nvmlInitWithFlags)
DRYFIT_SUCCEEDS(nvmlShutdown)
DRYFIT_SUCCEEDS(nvmlDeviceSetCpuAffinity)
DRYFIT_ALSO(nvmlInit_v2, nvmlInit)

DRYFIT_ENTRY const char* nvmlErrorString() { return "dryfit's virtual NVML refused the call"; }
DRYFIT_ENTRY int nvmlSystemGetDriverVersion(char* text, unsigned length) { return write(text, length, kDriverVersion); }
DRYFIT_ALSO(nvmlSystemGetDriverVersion, nvmlSystemGetNVMLVersion)
DRYFIT_ENTRY int nvmlSystemGetCudaDriverVersion(int* version) { return answer(version, kCudaVersion); }
DRYFIT_ALSO(nvmlSystemGetCudaDriverVersion, nvmlSystemGetCudaDriverVersion_v2)
DRYFIT_ENTRY int nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, card().count); }

DRYFIT_ENTRY int nvmlDeviceGetHandleByIndex_v2(int index, Handle* handle) {
  return exists(index) ? answer(handle, index + 1) : kInvalidArgument;
}
DRYFIT_ENTRY int nvmlDeviceGetHandleByUUID(const char* uuid, Handle* handle) {
  return find(handle, [&](int index) { return uuid_of(index) == uuid; });
}
DRYFIT_ENTRY int nvmlDeviceGetHandleByPciBusId_v2(const char* bus, Handle* handle) {
  return find(handle, [&](int index) { return bus_of(index).ends_with(bus); });
}

DRYFIT_ENTRY int nvmlDeviceGetIndex(Handle handle, unsigned* index) { return answer(index, index_of(handle)); }
DRYFIT_ALSO(nvmlDeviceGetIndex, nvmlDeviceGetMinorNumber)
DRYFIT_ENTRY int nvmlDeviceGetName(Handle, char* text, unsigned length) {
  return write(text, length, static_cast<const char*>(card().name));
}
DRYFIT_ENTRY int nvmlDeviceGetUUID(Handle handle, char* text, unsigned length) {
  return write(text, length, uuid_of(index_of(handle)));
}
DRYFIT_ENTRY int nvmlDeviceGetPciInfo_v3(Handle handle, Pci* pci) {
  *pci = {.numbers = {0, 16U + index_of(handle)}};
  write(pci->short_bus.data(), pci->short_bus.size(), bus_of(index_of(handle)).substr(4));
  return write(pci->bus.data(), pci->bus.size(), bus_of(index_of(handle)));
}
DRYFIT_ENTRY int nvmlDeviceGetCudaComputeCapability(Handle, int* major, int* minor) {
  answer(major, card().major);
  return answer(minor, card().minor);
}

DRYFIT_ENTRY int nvmlDeviceGetMemoryInfo(Handle handle, Memory* memory) {
  const std::int64_t free = dryfit_driver_free_bytes(index_of(handle));
  return answer(memory, Memory{card().memory_bytes, free, card().memory_bytes - free});
}
DRYFIT_ENTRY int nvmlDeviceGetMemoryInfo_v2(Handle handle, MemoryV2* memory) {
  const std::int64_t free = dryfit_driver_free_bytes(index_of(handle));
  return answer(memory, MemoryV2{memory->version, card().memory_bytes, 0, free, card().memory_bytes - free});
}

DRYFIT_ENTRY int nvmlDeviceGetUtilizationRates(Handle, std::array<unsigned, 2>* percents) {
  return answer(percents, std::array<unsigned, 2>{});
}
DRYFIT_ENTRY int nvmlDeviceGetPowerUsage(Handle, unsigned* milliwatts) { return answer(milliwatts, 0); }
DRYFIT_ALSO(nvmlDeviceGetPowerUsage, nvmlDeviceGetComputeMode)
DRYFIT_ALSO(nvmlDeviceGetPowerUsage, nvmlDeviceGetComputeRunningProcesses_v3)
DRYFIT_ALSO(nvmlDeviceGetPowerUsage, nvmlDeviceGetGraphicsRunningProcesses_v3)
DRYFIT_ENTRY int nvmlDeviceGetPowerManagementLimit(Handle, unsigned* milliwatts) {
  return answer(milliwatts, 1000 * card().power_limit_watts);
}
DRYFIT_ALSO(nvmlDeviceGetPowerManagementLimit, nvmlDeviceGetEnforcedPowerLimit)
DRYFIT_ENTRY int nvmlDeviceGetTemperature(Handle, int /*sensor*/, unsigned* degrees) { return answer(degrees, 0); }

DRYFIT_ENTRY int nvmlDeviceGetClockInfo(Handle, int clock, unsigned* megahertz) {
  constexpr int kMemoryClock = 2;
  return answer(megahertz, (clock == kMemoryClock ? card().memory_clock_khz : card().clock_khz) / 1000);
}
DRYFIT_ALSO(nvmlDeviceGetClockInfo, nvmlDeviceGetMaxClockInfo)

DRYFIT_ENTRY int nvmlDeviceGetNvLinkState(Handle, int link, int* is_active) {
  return link < card().nvlinks ? answer(is_active, 1) : kNotSupported;
}
DRYFIT_ENTRY int nvmlDeviceGetP2PStatus(Handle, Handle, int kind, int* status) {
  constexpr int kOverNvlink = 2;
  constexpr int kUnsupported = 5;
  return answer(status, kind == kOverNvlink && card().nvlinks == 0 ? kUnsupported : 0);
}
DRYFIT_ENTRY int nvmlDeviceGetMigMode() { return kNotSupported; }
DRYFIT_ALSO(nvmlDeviceGetMigMode, nvmlDeviceGetFanSpeed)

}  // namespace dryfit::driver
