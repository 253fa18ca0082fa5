#include "dryfit/pytree.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <unordered_set>

#include "base/text.h"
#include "dryfit/error.h"
#include "dryfit/units.h"
#include "operators/checks.h"

namespace dryfit {
namespace {

using Branches = std::vector<std::pair<std::string, c10::IValue>>;
using Difference = std::optional<std::string>;

std::string shown_value(const c10::IValue& value) {
  return value.isString() ? "'" + printable(value.toStringView()) + "'" : c10::str(value);
}

std::string_view node_kind(const c10::IValue& node) {
  if (node.isList()) return "a list";
  if (node.isTuple()) return "a tuple";
  if (node.isGenericDict()) return "a dict";
  if (node.isObject()) return "an object";
  if (node.isTensor() || node.isScalar()) return "a numeric leaf";
  if (node.isString() || node.isNone() || node.isDevice()) return "another leaf";
  throw UsageError(fmt::format("Cannot look inside a {} in a tree. Give its tensors instead.", node.tagKind()));
}

bool is_leaf(const c10::IValue& node) { return node_kind(node).ends_with("leaf"); }

/// The dense tensors that hold a tensor's contents.
Tensors stored_parts(const at::Tensor& tensor) {
  switch (tensor.layout()) {
    case at::kSparse:
      return {tensor._indices(), tensor._values()};
    case at::kSparseCsr:
    case at::kSparseBsr:
      return {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
    case at::kSparseCsc:
    case at::kSparseBsc:
      return {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
    default:
      return {tensor};
  }
}

/// The entries of `tensor`, where it or `other` may not be zero. Two sparse tensors are never made dense.
at::Tensor entries_beside(const at::Tensor& tensor, const at::Tensor& other) {
  if (tensor.is_quantized()) return tensor.dequantize();
  if (stored_parts(tensor).size() == 1 || stored_parts(other).size() == 1 || tensor.dense_dim() != other.dense_dim()) {
    return tensor.to_dense();
  }
  const at::Tensor own = tensor.to_sparse().cpu();
  const at::Tensor more = other.to_sparse().cpu();
  return at::_sparse_coo_tensor_unsafe(
             at::cat({own._indices(), more._indices()}, 1),
             at::cat({own._values(), at::zeros(more._values().sizes(), own._values().options())}), own.sizes(),
             own.options())
      .coalesce()
      .values();
}

/// A node's children, each with its step of the path. A dict's are sorted, so that their order does not matter.
Branches branches(const c10::IValue& node) {
  Branches children;
  if (node.isGenericDict()) {
    for (const auto& entry : node.toGenericDict()) children.emplace_back(shown_value(entry.key()), entry.value());
    std::ranges::sort(children, {}, &Branches::value_type::first);
  } else if (node.isObject()) {
    for (const c10::IValue& slot : node.toObjectRef().slots()) {
      children.emplace_back("'" + node.toObjectRef().type()->getAttributeName(children.size()) + "'", slot);
    }
  } else if (!is_leaf(node)) {
    for (const c10::IValue& child : node.isList() ? node.toListRef() : node.toTupleRef().elements().asArrayRef()) {
      children.emplace_back(std::to_string(children.size()), child);
    }
  }
  return children;
}

Difference leaf_difference(const c10::IValue& a, const c10::IValue& b, double rtol, double atol) {
  const auto tensor_of = [](const c10::IValue& leaf) {
    return leaf.isTensor() ? leaf.toTensor() : c10::scalar_to_tensor(leaf.toScalar());
  };
  at::Tensor left = tensor_of(a);
  at::Tensor right = tensor_of(b);
  if (!left.defined() || !right.defined()) {
    return left.defined() == right.defined() ? Difference() : "one tensor is undefined";
  }
  if (left.sizes() != right.sizes()) {
    return fmt::format("the shapes are {} and {}", format_shape(left.sizes().vec()), format_shape(right.sizes().vec()));
  }
  if (!operators::has_values(left) || !operators::has_values(right)) return "a tensor has no values to compare";
  const c10::ScalarType wide = left.is_complex() || right.is_complex() ? at::kComplexDouble : at::kDouble;
  std::tie(left, right) = std::pair(entries_beside(left.detach(), right.detach()).to(at::kCPU, wide),
                                    entries_beside(right.detach(), left.detach()).to(at::kCPU, wide));
  const at::Tensor apart = at::isclose(left, right, rtol, atol).logical_not();
  const auto count = apart.sum().item<std::int64_t>();
  if (count == 0) return std::nullopt;
  return fmt::format("{} of {} elements differ, by up to {:.3g} (rtol {:g}, atol {:g})", count, left.numel(),
                     (left - right).abs().masked_select(apart).max().item<double>(), rtol, atol);
}

Difference difference_at(const std::string& path, const c10::IValue& a, const c10::IValue& b, double rtol,
                         double atol) {
  const auto here = [&](const Difference& what) -> Difference {
    return what ? fmt::format("The trees differ at {}: {}.", path.empty() ? "the root" : path, *what) : Difference();
  };
  if (node_kind(a) != node_kind(b)) return here(fmt::format("{} against {}", node_kind(a), node_kind(b)));
  if (a.isTensor() || a.isScalar()) return here(leaf_difference(a, b, rtol, atol));
  if (is_leaf(a)) {
    return here(a == b ? Difference() : fmt::format("{} against {}", shown_value(a), shown_value(b)));
  }
  const Branches left = branches(a);
  const Branches right = branches(b);
  if (left.size() != right.size()) return here(fmt::format("{} entries against {}", left.size(), right.size()));
  for (std::size_t index = 0; index < left.size(); ++index) {
    const std::string& key = left[index].first;
    if (key != right[index].first) return here(fmt::format("key {} against {}", key, right[index].first));
    const std::string deeper = fmt::format("{}[{}]", path, key);
    if (Difference found = difference_at(deeper, left[index].second, right[index].second, rtol, atol)) return found;
  }
  return std::nullopt;
}

}  // namespace

c10::IValue pytree_of(const torch::nn::Module& module) {
  c10::Dict<std::string, at::Tensor> tensors;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const auto& named : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& entry : named) {
      if (seen.insert(entry.value().unsafeGetTensorImpl()).second) tensors.insert(entry.key(), entry.value());
    }
  }
  return tensors;
}

std::int64_t pytree_nbytes(const c10::IValue& tree) {
  std::int64_t bytes = 0;
  if (tree.isTensor() && tree.toTensor().defined()) {
    for (const at::Tensor& part : stored_parts(tree.toTensor().detach())) bytes += part.numel() * part.element_size();
  }
  for (const auto& [key, child] : branches(tree)) bytes += pytree_nbytes(child);
  return bytes;
}

std::optional<std::string> pytree_difference(const c10::IValue& a, const c10::IValue& b, double rtol, double atol) {
  if (!(rtol >= 0 && atol >= 0)) {
    throw UsageError(fmt::format("rtol and atol must be 0 or more, but are {} and {}.", rtol, atol));
  }
  return difference_at("", a, b, rtol, atol);
}

void assert_pytree_allclose(const c10::IValue& a, const c10::IValue& b, double rtol, double atol) {
  if (const Difference found = pytree_difference(a, b, rtol, atol)) throw Error(*found);
}

}  // namespace dryfit
