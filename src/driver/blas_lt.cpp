// cuBLASLt. A product's sizes are in the layouts of its matrices. Its caller brings the workspace.

#include <cstring>

#include "driver/entries.h"

namespace dryfit::driver {
namespace {

/// It also fits in the room that a caller gives to cublasLtMatrixLayoutInit.
struct Layout {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  int type = -1;
  std::int64_t batch = 1;
};

}  // namespace

DRYFIT_ENTRY int cublasLtMatrixLayoutCreate(Layout** layout, int type, std::int64_t rows, std::int64_t columns) {
  return answer(layout, new Layout{rows, columns, type});
}

DRYFIT_ENTRY int cublasLtMatrixLayoutInit_internal(Layout* layout, std::size_t /*room*/, int type, std::int64_t rows,
                                                   std::int64_t columns) {
  return answer(layout, Layout{rows, columns, type});
}

DRYFIT_ENTRY int cublasLtMatrixLayoutDestroy(const Layout* layout) {
  delete layout;
  return success;
}

DRYFIT_ENTRY int cublasLtMatrixLayoutSetAttribute(Layout* layout, int attribute, const std::int32_t* value) {
  constexpr int kBatchCount = 5;
  if (attribute == kBatchCount) layout->batch = *value;
  return success;
}

DRYFIT_ENTRY int cublasLtMatmul(void*, void*, void*, void*, const Layout* left, void*, void*, void*, void*, void*,
                                void*, const Layout* result) {
  // Whether or not the left matrix is transposed, one of its sides is the result's.
  const std::int64_t depth = result->rows == 0 ? 0 : left->rows * left->columns / result->rows;
  host().launch({result->batch, result->rows, result->columns, depth, left->type});
  return success;
}

DRYFIT_ENTRY int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int /*wanted*/,
                                                void* algorithms, int* count) {
  constexpr std::size_t kResultBytes = 96;
  std::memset(algorithms, 0, kResultBytes);
  return answer(count, 1);
}

DRYFIT_MAKES_HANDLE(cublasLtCreate)
DRYFIT_MAKES_HANDLE(cublasLtMatmulDescCreate)
DRYFIT_MAKES_HANDLE(cublasLtMatmulPreferenceCreate)
DRYFIT_SUCCEEDS(cublasLtDestroy)
DRYFIT_SUCCEEDS(cublasLtMatmulDescDestroy)
DRYFIT_SUCCEEDS(cublasLtMatmulDescInit_internal)
DRYFIT_SUCCEEDS(cublasLtMatmulDescSetAttribute)
DRYFIT_SUCCEEDS(cublasLtMatmulPreferenceDestroy)
DRYFIT_SUCCEEDS(cublasLtMatmulPreferenceInit_internal)
DRYFIT_SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)

}  // namespace dryfit::driver
