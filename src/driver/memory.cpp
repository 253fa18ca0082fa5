// Memory that an extension takes for itself, from the runtime or the driver, and its copies.

#include <cstdlib>
#include <cstring>

#include "driver/entries.h"

namespace dryfit::driver {
namespace {

bool is_on_card(const void* pointer) { return reinterpret_cast<std::uint64_t>(pointer) - kFirstPointer < kPointerSpan; }

int take(void** pointer, std::size_t bytes, bool charges) {
  *pointer = bytes == 0 ? nullptr : host().allocate(static_cast<std::int64_t>(bytes), charges);
  return *pointer == nullptr && bytes > 0 ? out_of_memory : success;
}

/// The start of cudaPointerAttributes.
struct PointerAttributes {
  int type;
  int device;
  const void* on_device;
  const void* on_host;
};

}  // namespace

DRYFIT_ENTRY int cudaMalloc(void** pointer, std::size_t bytes) { return take(pointer, bytes, true); }
DRYFIT_ALSO(cudaMalloc, cudaMallocAsync)
DRYFIT_ALSO(cudaMalloc, cuMemAlloc_v2)
DRYFIT_ALSO(cudaMalloc, cuMemCreate)
DRYFIT_ENTRY int cuMemAddressReserve(void** pointer, std::size_t bytes) { return take(pointer, bytes, false); }
DRYFIT_ENTRY int cuMemGetAllocationGranularity(std::size_t* bytes) { return answer(bytes, 2 << 20); }
DRYFIT_SUCCEEDS(cuMemMap)
DRYFIT_SUCCEEDS(cuMemUnmap)
DRYFIT_SUCCEEDS(cuMemSetAccess)

DRYFIT_ENTRY int cudaFree(void* pointer) {
  host().release(pointer);
  return success;
}
DRYFIT_ALSO(cudaFree, cudaFreeAsync)
DRYFIT_ALSO(cudaFree, cuMemFree_v2)
DRYFIT_ALSO(cudaFree, cuMemRelease)
DRYFIT_ALSO(cudaFree, cuMemAddressFree)

DRYFIT_ENTRY int cudaMemGetInfo(std::size_t* free_bytes, std::size_t* total_bytes) {
  answer(free_bytes, host().free_bytes(host().current_device()));
  return answer(total_bytes, card().memory_bytes);
}
DRYFIT_ALSO(cudaMemGetInfo, cuMemGetInfo_v2)

DRYFIT_ENTRY int cudaHostAlloc(void** pointer, std::size_t bytes) {
  return posix_memalign(pointer, 4096, bytes) == 0 ? success : out_of_memory;
}
DRYFIT_ALSO(cudaHostAlloc, cudaMallocHost)

DRYFIT_ENTRY int cudaFreeHost(void* pointer) {
  std::free(pointer);
  return success;
}
DRYFIT_ENTRY int cudaHostGetDevicePointer(void** on_device, void* on_host) { return answer(on_device, on_host); }
DRYFIT_SUCCEEDS(cudaHostRegister)
DRYFIT_SUCCEEDS(cudaHostUnregister)

DRYFIT_ENTRY int cudaPointerGetAttributes(PointerAttributes* attributes, const void* pointer) {
  constexpr int kDeviceMemory = 2;
  return answer(attributes, is_on_card(pointer) ? PointerAttributes{kDeviceMemory, host().current_device(), pointer}
                                                : PointerAttributes{});
}

// These share memory between processes, or look into it. They are here so that the libraries that name them can load.
DRYFIT_REFUSES(cuPointerGetAttribute)
DRYFIT_REFUSES(cuMemExportToShareableHandle)
DRYFIT_REFUSES(cuMemImportFromShareableHandle)

DRYFIT_ENTRY int cudaMemcpy(void* target, const void* source, std::size_t bytes) {
  if (is_on_card(target)) {
    host().launch({});
  } else if (bytes > 0 && is_on_card(source)) {
    host().read_back();
    std::memset(target, 0, bytes);
  } else if (bytes > 0) {
    std::memmove(target, source, bytes);
  }
  return success;
}
DRYFIT_ALSO(cudaMemcpy, cudaMemcpyAsync)
DRYFIT_ALSO(cudaMemcpy, cuMemcpyHtoD_v2)
DRYFIT_ALSO(cudaMemcpy, cuMemcpyDtoH_v2)
DRYFIT_ALSO(cudaMemcpy, cuMemcpyDtoD_v2)

DRYFIT_LAUNCHES(cudaMemset)
DRYFIT_LAUNCHES(cudaMemsetAsync)
DRYFIT_LAUNCHES(cuMemsetD8Async)
DRYFIT_LAUNCHES(cuMemsetD32Async)

}  // namespace dryfit::driver
