#include "device/values/reads.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "device/dispatch/shapes.h"
#include "device/experiments/experiments.h"
#include "device/session.h"
#include "device/values/bounds.h"
#include "device/values/host_tensors.h"
#include "device/values/values.h"
#include "dryfit/units.h"

namespace dryfit::device {
namespace {

std::string shown(const at::Tensor& values) {
  if (values.numel() != 1) return "stand-in values (mostly 1, or False)";
  const PlainDispatch plain;
  const c10::Scalar value = values.item();
  if (value.isBoolean()) return value.toBool() ? "True" : "False";
  return value.isIntegral(false) ? std::to_string(value.toLong()) : fmt::format("{:g}", value.toComplexDouble().real());
}

// Offloading and saving move whole tensors that no code looks into.
bool is_only_moved(const at::Tensor& tensor, bool is_awaited) {
  constexpr std::int64_t kMostFloatBytes = 4 * kMiB;
  if (tensor.numel() == 1) return false;
  const VirtualStorage& storage = *storage_of(tensor);
  const Category category = storage.allocation == kNone
                                ? Category::temporaries
                                : recorder().recording().allocations[storage.allocation].category;
  if (storage.is_weight || category == Category::gradients || category == Category::optimizer) return true;
  const std::int64_t bytes = tensor.numel() * tensor.element_size();
  const bool may_be_weights = tensor.is_floating_point() || tensor.element_size() == 1;
  return may_be_weights && bytes > (is_awaited && !in_backward() ? kMostFloatBytes : kLargeHostBytes - 1);
}

}  // namespace

std::optional<at::Tensor> note_read(const at::Tensor& tensor, const at::Tensor& values, bool is_awaited) {
  const Contents contents = contents_of(tensor);
  const bool is_flag = tensor.scalar_type() == at::kBool && tensor.numel() == 1;
  if (contents <= Contents::drawn && !is_flag) ++session().known_numbers_read;
  if (contents == Contents::known) return std::nullopt;
  note_made_up_value();
  std::optional<at::Tensor> others;
  if (contents > Contents::drawn && !is_only_moved(tensor, is_awaited))
    others = experiments::on_read({values, contents, stated_bounds_of(tensor)});
  if (contents == Contents::alike) return others;
  recorder().assume_once_per_line(fmt::format(
      "A value that needs real data was read and taken as {}; any branch or size that uses it follows that.",
      shown(others.value_or(values))));
  return others;
}

std::optional<at::Tensor> note_read_from_absent_ranks(const at::Tensor& values) {
  if (values.numel() > kMostFloats) return std::nullopt;
  return experiments::on_read({values, Contents::alike, as_type({}, values.scalar_type())});
}

}  // namespace dryfit::device
