#pragma once

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/Tensor.h>

namespace dryfit {

/// The tensors that hold a tensor's bytes: itself, or a sparse one's indices and then its values. It runs no operation.
inline c10::SmallVector<at::Tensor, 3> dense_parts(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  if (tensor.has_storage()) return {tensor};
  if (const auto* coo = dynamic_cast<const at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl()))
    return {coo->indices(), coo->values()};
  if (const auto* compressed = dynamic_cast<const at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl()))
    return {compressed->compressed_indices(), compressed->plain_indices(), compressed->values()};
  return {tensor};
}

}  // namespace dryfit
