// An extension's host code, bound in each of the usual ways. Its kernels are null, so it needs no nvcc.

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

namespace {

void launch(cudaStream_t stream) { C10_CUDA_CHECK(cudaLaunchKernel(nullptr, dim3(1), dim3(1), nullptr, 0, stream)); }

at::Tensor scan(const at::Tensor& input) {
  const c10::cuda::CUDAGuard guard(input.device());
  const cudaDeviceProp& card = *at::cuda::getCurrentDeviceProperties();
  const auto rows = static_cast<std::int64_t>(card.multiProcessorCount) * card.major;
  const at::Tensor scratch = at::empty({rows, static_cast<std::int64_t>(card.sharedMemPerBlockOptin)}, input.options());
  launch(c10::cuda::getCurrentCUDAStream());
  return at::empty_like(input);
}

at::Tensor activate(const at::Tensor& input) {
  launch(nullptr);
  return at::empty_like(input);
}

std::int64_t count(const at::Tensor& input) {
  const at::Tensor found = at::zeros({}, input.options().dtype(at::kLong));
  launch(nullptr);
  return found.item<std::int64_t>();
}

void multiply(const at::Tensor& square) {
  const int side = static_cast<int>(square.size(0));
  cublasSgemm(at::cuda::getCurrentCUDABlasHandle(), CUBLAS_OP_N, CUBLAS_OP_N, side, side, side, nullptr, nullptr, side,
              nullptr, side, nullptr, nullptr, side);
}

void multiply_with_lt(const at::Tensor& /*operands*/) {
  cublasLtMatrixLayout_t left = nullptr;
  cublasLtMatrixLayout_t result = nullptr;
  cublasLtMatrixLayoutCreate(&left, CUDA_R_16BF, 30, 10, 30);  // It is transposed.
  cublasLtMatrixLayoutCreate(&result, CUDA_R_16BF, 10, 20, 10);
  cublasLtMatmul(nullptr, nullptr, nullptr, nullptr, left, nullptr, nullptr, nullptr, nullptr, result, nullptr, result,
                 nullptr, nullptr, 0, nullptr);
  cublasLtMatrixLayoutDestroy(left);
  cublasLtMatrixLayoutDestroy(result);
}

struct Plan {
  explicit Plan(std::size_t bytes) { C10_CUDA_CHECK(cudaMalloc(&buffer, bytes)); }
  Plan(const Plan&) = delete;
  ~Plan() { cudaFree(buffer); }
  void* buffer = nullptr;
};

}  // namespace

extern "C" int fill(float* target) { return cudaMemsetAsync(target, 0, 4, nullptr); }

TORCH_LIBRARY(extension, library) {
  library.def("scan(Tensor input) -> Tensor");
  library.impl("scan", c10::kCUDA, scan);
  library.def("activate(Tensor input) -> Tensor");
  library.impl("activate", c10::kCUDA, activate);
}

PYBIND11_MODULE(extension, module) {
  module.def("scan", scan).def("activate", activate).def("count", count).def("multiply", multiply);
  module.def("multiply_with_lt", multiply_with_lt);
  module.def("unknown", [] { C10_CUDA_CHECK(cudaDeviceSetLimit(cudaLimitStackSize, 1)); });
  py::class_<Plan>(module, "Plan").def(py::init<std::size_t>()).def("scan", [](Plan&, const at::Tensor& input) {
    return scan(input);
  });
}
