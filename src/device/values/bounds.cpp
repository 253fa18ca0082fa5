#include "device/values/bounds.h"

#include <ATen/ATen.h>

#include <cmath>

#include "device/dispatch/shapes.h"
#include "device/values/host_tensors.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

constexpr Bounds kNoValues{.low = Bounds::kEndless, .high = -Bounds::kEndless};

Bounds bounds_of_type(c10::ScalarType dtype) {
  if (dtype == at::kBool) return {0, 1};
  if (dtype == at::kByte) return {0, 255};
  return dtype == at::kChar ? Bounds{-128, 127} : Bounds{};
}

Bounds least_and_greatest(const at::Tensor& values) {
  if (values.is_complex() || (values.is_floating_point() && values.numel() > kMostFloats)) return {};
  const PlainDispatch plain;
  try {
    const auto [least, greatest] = at::aminmax(values);
    const Bounds bounds{least.item<double>(), greatest.item<double>()};
    return bounds.low <= bounds.high ? bounds : Bounds{};
  } catch (const std::exception&) {
    return {};  // The CPU lacks this dtype.
  }
}

Bounds bounds_of_storage(const at::Tensor& tensor) {
  const VirtualStorage& storage = *storage_of(tensor);
  if (storage.contents == Contents::blank) return kNoValues;
  if (storage.contents > Contents::drawn) return storage.bounds;
  if (!storage.values) return {};
  const PlainDispatch plain;
  return least_and_greatest(at::empty({0}, tensor.scalar_type()).set_(storage.values));
}

}  // namespace

Bounds stated_bounds_of(const at::Tensor& tensor) {
  const VirtualStorage* storage = storage_of(tensor);
  if (contents_of(tensor) <= Contents::drawn) return bounds_of_type(tensor.scalar_type());
  return as_type(storage != nullptr ? storage->bounds : host_bounds_of(tensor.storage()), tensor.scalar_type());
}

Bounds bounds_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return kNoValues;
  const bool is_cheap = tensor.is_floating_point() ? tensor.numel() <= kMostFloats : tensor.element_size() > 1;
  const bool is_real = is_cheap && contents_of(tensor) <= Contents::drawn &&
                       (tensor.is_cpu() || storage_of(tensor) != nullptr) &&
                       computed_contents_of(tensor) <= Contents::drawn;
  return is_real ? least_and_greatest(values_of(tensor)) : stated_bounds_of(tensor);
}

Bounds bounds_after_write(const at::Tensor& tensor, Bounds written) {
  written = as_type(written, tensor.scalar_type());
  return written.says_nothing() || fills_storage(tensor) ? written : either(written, bounds_of_storage(tensor));
}

Bounds either(const Bounds& one, const Bounds& other) {
  return {std::min(one.low, other.low), std::max(one.high, other.high), one.are_counts || other.are_counts};
}

Bounds as_type(Bounds bounds, c10::ScalarType dtype) {
  // Infinities that cancel give NaN, for which this fails too.
  if (!(bounds.low <= bounds.high)) return bounds_of_type(dtype);
  if (dtype == at::kBool)
    return {bounds.low > 0 || bounds.high < 0 ? 1.0 : 0, bounds.low == 0 && bounds.high == 0 ? 0 : 1.0};
  if (!c10::isIntegralType(dtype, /*includeBool=*/false)) return bounds;
  const Bounds allowed = bounds_of_type(dtype);
  if (bounds.low < allowed.low || bounds.high > allowed.high) return allowed;  // They wrap around.
  return {std::trunc(bounds.low), std::trunc(bounds.high), bounds.are_counts};
}

double possible_value(const Bounds& bounds, double wanted, bool is_whole) {
  if (bounds.low <= wanted && wanted <= bounds.high) return wanted;
  if (!bounds.is_finite()) return wanted < bounds.low ? bounds.low + 1 : bounds.high - 1;
  const double middle = (bounds.low + bounds.high) / 2;
  return is_whole ? std::floor(middle) : middle;
}

}  // namespace dryfit::device
