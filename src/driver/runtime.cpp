// The CUDA runtime's devices, streams and launches. These come before libcudart's own, whose other functions fail.

#include <array>
#include <cstdio>
#include <cstring>

#include "driver/entries.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
namespace dryfit::driver {
namespace {

/// A field of cudaDeviceProp: its attribute, its size, and its offset in CUDA 12 and in 13.
struct Property {
  int attribute;
  std::size_t bytes;
  std::array<std::size_t, 2> offsets;
};

constexpr std::array<Property, 25> kProperties = {
    {{8, 8, {296, 296}},  {12, 4, {304, 304}}, {10, 4, {308, 308}},  {1, 4, {320, 320}},   {2, 4, {324, 324}},
     {3, 4, {328, 328}},  {4, 4, {332, 332}},  {5, 4, {336, 336}},   {6, 4, {340, 340}},   {7, 4, {344, 344}},
     {9, 8, {352, 352}},  {75, 4, {360, 360}}, {76, 4, {364, 364}},  {16, 4, {388, 384}},  {33, 4, {584, 568}},
     {41, 4, {604, 588}}, {38, 4, {616, 596}}, {39, 4, {624, 604}},  {81, 8, {640, 624}},  {82, 4, {648, 632}},
     {95, 4, {688, 668}}, {97, 8, {696, 672}}, {106, 4, {712, 688}}, {111, 8, {720, 696}}, {120, 4, {772, 748}}}};

int describe(char* properties, int index, bool is_cuda_13) {
  constexpr std::size_t kMemoryOffset = 288;
  if (!exists(index)) return invalid_device;
  std::memset(properties, 0, is_cuda_13 ? 1008 : 1032);
  std::memcpy(properties, static_cast<const char*>(card().name), sizeof card().name);
  std::memcpy(properties + kMemoryOffset, &card().memory_bytes, sizeof card().memory_bytes);
  for (const Property& each : kProperties) {
    const std::int64_t value = attribute_of(each.attribute, index);
    std::memcpy(properties + each.offsets.at(is_cuda_13 ? 1 : 0), &value, each.bytes);
  }
  return success;
}

/// The start of cudaFuncAttributes.
struct FunctionAttributes {
  std::array<std::size_t, 3> memory_bytes{};
  int most_threads = 1024;
  int registers = 32;
  int ptx_version = 0;
  int binary_version = 0;
  int cache_mode = 0;
  int most_shared_bytes = 48 << 10;
};

}  // namespace

DRYFIT_ENTRY int cudaGetDeviceCount(int* count) { return answer(count, card().count); }
DRYFIT_ENTRY int cudaGetDevice(int* index) { return answer(index, host().current_device()); }
DRYFIT_ENTRY int cudaDriverGetVersion(int* version) { return answer(version, kCudaVersion); }
DRYFIT_ENTRY int cudaRuntimeGetVersion(int* version) { return answer(version, kCudaVersion); }
DRYFIT_ENTRY int cudaGetDeviceProperties(char* properties, int index) { return describe(properties, index, true); }
DRYFIT_ENTRY int cudaGetDeviceProperties_v2(char* properties, int index) { return describe(properties, index, false); }
DRYFIT_ENTRY int cudaDeviceCanAccessPeer(int* can, int one, int other) { return answer(can, one != other); }

DRYFIT_ENTRY int cudaSetDevice(int index) {
  if (exists(index)) host().select_device(index);
  return exists(index) ? success : invalid_device;
}

DRYFIT_ENTRY int cudaDeviceGetAttribute(int* value, int attribute, int index) {
  return exists(index) ? answer(value, attribute_of(attribute, index)) : invalid_device;
}

DRYFIT_ENTRY int cudaDeviceGetPCIBusId(char* text, int length, int index) {
  std::snprintf(text, length, "%s", bus_of(index).c_str() + 4);
  return success;
}

DRYFIT_ENTRY int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -3);
}

// CUB picks its tiles, and so its scratch memory, by the architecture that a kernel was built for.
DRYFIT_ENTRY int cudaFuncGetAttributes(FunctionAttributes* attributes) {
  const int architecture = (10 * card().major) + (card().major == 8 && card().minor > 6 ? 6 : card().minor);
  return answer(attributes, FunctionAttributes{.ptx_version = architecture, .binary_version = architecture});
}

DRYFIT_ENTRY int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void* /*kernel*/, int threads,
                                                               std::size_t shared_bytes) {
  return answer(blocks, resident_blocks(threads, shared_bytes));
}
DRYFIT_ALSO(cudaOccupancyMaxActiveBlocksPerMultiprocessor, cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)
DRYFIT_ALSO(cudaOccupancyMaxActiveBlocksPerMultiprocessor, cuOccupancyMaxActiveBlocksPerMultiprocessor)

DRYFIT_ENTRY int cudaOccupancyMaxActiveClusters(int* clusters) { return answer(clusters, card().multiprocessors / 2); }
DRYFIT_ENTRY int cudaStreamIsCapturing(void* /*stream*/, int* status) { return answer(status, 0); }
DRYFIT_ALSO(cudaStreamIsCapturing, cudaStreamGetCaptureInfo)
DRYFIT_ALSO(cudaStreamIsCapturing, cudaStreamGetCaptureInfo_v2)
DRYFIT_ALSO(cudaStreamIsCapturing, cudaStreamGetPriority)
// Not 0, because code that times kernels divides by it.
DRYFIT_ENTRY int cudaEventElapsedTime(float* milliseconds) { return answer(milliseconds, 1); }
DRYFIT_ENTRY void* __cudaRegisterFatBinary() { return new_handle(); }

DRYFIT_MAKES_HANDLE(__cudaGetKernel)
DRYFIT_MAKES_HANDLE(cudaGetFuncBySymbol)
DRYFIT_MAKES_HANDLE(cudaStreamCreate)
DRYFIT_MAKES_HANDLE(cudaStreamCreateWithFlags)
DRYFIT_MAKES_HANDLE(cudaStreamCreateWithPriority)
DRYFIT_MAKES_HANDLE(cudaEventCreate)
DRYFIT_MAKES_HANDLE(cudaEventCreateWithFlags)

DRYFIT_LAUNCHES(__cudaLaunchKernel)
DRYFIT_LAUNCHES(__cudaLaunchKernel_ptsz)
DRYFIT_LAUNCHES(cudaLaunchKernel)
DRYFIT_LAUNCHES(cudaLaunchKernel_ptsz)
DRYFIT_LAUNCHES(cudaLaunchKernelExC)
DRYFIT_LAUNCHES(cudaLaunchCooperativeKernel)

DRYFIT_WAITS(cudaDeviceSynchronize)
DRYFIT_WAITS(cudaStreamSynchronize)
DRYFIT_WAITS(cudaEventSynchronize)

DRYFIT_SUCCEEDS(__cudaRegisterFatBinaryEnd)
DRYFIT_SUCCEEDS(__cudaUnregisterFatBinary)
DRYFIT_SUCCEEDS(__cudaRegisterFunction)
DRYFIT_SUCCEEDS(__cudaRegisterVar)
DRYFIT_SUCCEEDS(__cudaRegisterManagedVar)
DRYFIT_SUCCEEDS(__cudaPushCallConfiguration)
DRYFIT_SUCCEEDS(__cudaPopCallConfiguration)
DRYFIT_SUCCEEDS(cudaGetLastError)
DRYFIT_SUCCEEDS(cudaPeekAtLastError)
DRYFIT_SUCCEEDS(cudaFuncSetAttribute)
DRYFIT_SUCCEEDS(cudaFuncSetCacheConfig)
DRYFIT_SUCCEEDS(cudaDeviceEnablePeerAccess)
DRYFIT_SUCCEEDS(cudaMemcpyToSymbol)
DRYFIT_SUCCEEDS(cudaMemcpyToSymbolAsync)
DRYFIT_SUCCEEDS(cudaProfilerStart)
DRYFIT_SUCCEEDS(cudaProfilerStop)
DRYFIT_SUCCEEDS(cudaStreamDestroy)
DRYFIT_SUCCEEDS(cudaStreamQuery)
DRYFIT_SUCCEEDS(cudaStreamWaitEvent)
DRYFIT_SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
DRYFIT_SUCCEEDS(cudaEventDestroy)
DRYFIT_SUCCEEDS(cudaEventQuery)
DRYFIT_SUCCEEDS(cudaEventRecord)
DRYFIT_SUCCEEDS(cudaEventRecordWithFlags)

}  // namespace dryfit::driver
// NOLINTEND(bugprone-reserved-identifier)
