#include "device/following/script.h"

#include <ATen/ExpandUtils.h>

#include <string_view>

#include "device/session.h"
#include "device/values/values.h"

namespace dryfit::device {

std::optional<TensorModel> TensorModel::of(const at::Tensor& tensor) {
  const at::Tensor local = local_part(tensor);
  const VirtualStorage* storage = storage_of(local);
  if (storage == nullptr || storage->device == nullptr || local.key_set().has(c10::DispatchKey::Python)) return {};
  TensorModel model{.dtype = local.scalar_type(),
                    .sizes = at::DimVector(local.sizes()),
                    .strides = at::DimVector(local.strides()),
                    .offset = local.storage_offset(),
                    .card = storage->device->card(),
                    .like = *storage,
                    .fills_storage = device::fills_storage(local)};
  model.like.owner.reset();
  if (local.is_same(tensor)) return model;
  model.wrap = frontend()->wrapper_like(tensor);
  return model.wrap ? std::optional(model) : std::nullopt;
}

at::Tensor TensorModel::make(c10::Storage storage, std::optional<c10::IntArrayRef> other_sizes) const {
  if (!storage) {
    const OnCard on_card(card);
    const auto elements = static_cast<std::int64_t>(c10::elementSize(dtype));
    const at::Tensor fresh =
        make_tensor({other_sizes ? c10::multiply_integers(*other_sizes) : like.bytes / elements}, dtype);
    forget_values(fresh, like.guess);
    storage = fresh.storage();
  }
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::scalarTypeToTypeMeta(dtype));
  if (other_sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
        *other_sizes, c10::IntArrayRef(at::infer_dense_strides(*other_sizes, strides)));
  } else {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(sizes), c10::IntArrayRef(strides), offset);
  }
  return wrap ? wrap(tensor) : tensor;
}

std::uint64_t TensorModel::digest() const {
  std::uint64_t hash = steps::mix(steps::mix(static_cast<std::uint64_t>(dtype), offset), slot);
  for (const at::DimVector* numbers : {&sizes, &strides})
    hash = std::accumulate(numbers->begin(), numbers->end(), hash, steps::mix);
  if (like.contents != Contents::known || !like.values) return hash;
  return steps::mix(
      hash, std::hash<std::string_view>()({static_cast<const char*>(like.values.data()), like.values.nbytes()}));
}

}  // namespace dryfit::device
