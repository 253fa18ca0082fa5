// cuDNN's handle, its graph API (convolution and attention) and its size queries. Only the real library knows how
// much workspace or reserve space it wants, so the mock asks for none.

#include <cudnn.h>

#include "mock_answers.h"

namespace {

constexpr auto answer = [](auto* result, auto value) { return mock::answer<cudnnStatus_t>(result, value); };

}  // namespace

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return mock::new_handle<cudnnStatus_t>(handle); }
cudnnStatus_t cudnnGetStream(cudnnHandle_t, cudaStream_t* stream) { return answer(stream, nullptr); }
size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return CUDART_VERSION; }

void cudnnGetLastErrorString(char* message, size_t capacity) {
  if (capacity > 0) message[0] = '\0';
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, cudnnBackendDescriptor_t* descriptor) {
  return mock::new_handle<cudnnStatus_t>(descriptor);
}

// Every graph has one suggested engine, without knobs, notes or workspace.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t, int64_t capacity, int64_t* count, void* values) {
  int64_t* number = capacity > 0 ? static_cast<int64_t*>(values) : nullptr;
  switch (name) {
    case CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT:
      answer(number, 64);  // Attention asks for some engines by number.
      return answer(count, 1);
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX:
    case CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE:
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
      answer(number, 0);
      return answer(count, 1);
    case CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED:
      answer(static_cast<int32_t*>(values), 0);
      return answer(count, 1);
    case CUDNN_ATTR_ENGINEHEUR_RESULTS:
    case CUDNN_ATTR_ENGINECFG_ENGINE:
    case CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG:
      return answer(count, 1);
    default:
      return answer(count, 0);
  }
}

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                       cudnnBatchNormOps_t, cudnnTensorDescriptor_t,
                                                                       cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
                                                                       cudnnTensorDescriptor_t,
                                                                       cudnnActivationDescriptor_t, size_t* bytes) {
  return answer(bytes, 0);
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                cudnnBatchNormOps_t, cudnnTensorDescriptor_t,
                                                                cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
                                                                cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
                                                                cudnnTensorDescriptor_t, cudnnActivationDescriptor_t,
                                                                size_t* bytes) {
  return answer(bytes, 0);
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                   cudnnBatchNormOps_t, cudnnActivationDescriptor_t,
                                                                   cudnnTensorDescriptor_t, size_t* bytes) {
  return answer(bytes, 0);
}

cudnnStatus_t cudnnGetCTCLossWorkspaceSize(cudnnHandle_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, const int*,
                                           const int*, const int*, cudnnCTCLossAlgo_t, cudnnCTCLossDescriptor_t,
                                           size_t* bytes) {
  return answer(bytes, 0);
}

cudnnStatus_t cudnnGetCTCLossWorkspaceSize_v8(cudnnHandle_t, cudnnCTCLossAlgo_t, cudnnCTCLossDescriptor_t,
                                              cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, size_t* bytes) {
  return answer(bytes, 0);
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t, size_t* bytes) { return answer(bytes, 0); }

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t, cudnnRNNDescriptor_t, cudnnForwardMode_t,
                                        cudnnRNNDataDescriptor_t, size_t* workspace_bytes, size_t* reserve_bytes) {
  answer(workspace_bytes, 0);
  return answer(reserve_bytes, 0);
}
