// cuBLAS's products, whose arguments give their sizes.

#include "driver/entries.h"

namespace dryfit::driver {
namespace {

int multiply(int batch, int rows, int columns, int depth) {
  host().launch({batch, rows, columns, depth});
  return success;
}

using Pointer = const void*;
using Stride = std::int64_t;

}  // namespace

DRYFIT_ENTRY int cublasGemmEx(Pointer, int, int, int rows, int columns, int depth) {
  return multiply(1, rows, columns, depth);
}
DRYFIT_ALSO(cublasGemmEx, cublasSgemm_v2)
DRYFIT_ALSO(cublasGemmEx, cublasDgemm_v2)
DRYFIT_ALSO(cublasGemmEx, cublasHgemm)
DRYFIT_ALSO(cublasGemmEx, cublasSgemmEx)

DRYFIT_ENTRY int cublasSgemmStridedBatched(Pointer, int, int, int rows, int columns, int depth, Pointer, Pointer, int,
                                           Stride, Pointer, int, Stride, Pointer, Pointer, int, Stride, int batch) {
  return multiply(batch, rows, columns, depth);
}
DRYFIT_ALSO(cublasSgemmStridedBatched, cublasDgemmStridedBatched)
DRYFIT_ALSO(cublasSgemmStridedBatched, cublasHgemmStridedBatched)

DRYFIT_ENTRY int cublasGemmStridedBatchedEx(Pointer, int, int, int rows, int columns, int depth, Pointer, Pointer, int,
                                            int, Stride, Pointer, int, int, Stride, Pointer, Pointer, int, int, Stride,
                                            int batch) {
  return multiply(batch, rows, columns, depth);
}

DRYFIT_ENTRY int cublasGetMathMode(Pointer, int* mode) { return answer(mode, 0); }
DRYFIT_ENTRY int cublasGetStream_v2(Pointer, void** stream) { return answer(stream, nullptr); }
DRYFIT_MAKES_HANDLE(cublasCreate_v2)
DRYFIT_SUCCEEDS(cublasDestroy_v2)
DRYFIT_SUCCEEDS(cublasSetMathMode)
DRYFIT_SUCCEEDS(cublasSetPointerMode_v2)
DRYFIT_SUCCEEDS(cublasSetStream_v2)
DRYFIT_SUCCEEDS(cublasSetWorkspace_v2)

}  // namespace dryfit::driver

// torch's own would take cuBLAS's workspace from the real allocator, and not from the virtual GPU's.
namespace at::cuda {

__attribute__((visibility("default"))) void* getCurrentCUDABlasHandle() {
  dryfit::driver::host().use_blas();
  static void* const handle = dryfit::driver::new_handle();
  return handle;
}

__attribute__((visibility("default"))) void* getCurrentCUDABlasHandle(bool /*sets_it_up*/) {
  return getCurrentCUDABlasHandle();
}

}  // namespace at::cuda
