#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device/memory/storage.h"
#include "dryfit/rule.h"

namespace dryfit::device {

/// Gives the bounds of one of a finished call's outputs.
using BoundsRule = Bounds (*)(const Invocation& invocation, std::size_t output);

/// What the virtual GPU needs to know of an operator, worked out once from its schema and tags.
struct Operation {
  Operation(const c10::OperatorHandle& operator_handle, Rule operation_rule, bool is_own_rule);

  /// Whether it writes to this argument without reading it.
  [[nodiscard]] bool only_writes(std::size_t argument) const;

  c10::OperatorHandle handle;
  Rule rule;
  bool has_own_rule;
  std::string name;  ///< "add_"
  Index name_index = kNone;

  std::vector<std::size_t> written;       ///< The arguments that it changes.
  std::vector<std::size_t> destinations;  ///< Those that receive its results: `self` in place, or the out= ones.
  bool in_place = false;
  bool has_out = false;
  bool random = false;
  bool data_dependent_shape = false;
  /// Scalars do not change the results' shapes, so calls that differ only in them share one memo entry.
  bool ignores_scalar_values = false;
  BoundsRule bounds_rule = nullptr;
};

/// The name under which an operator's rule is registered: "aten::add" for aten::add_.Tensor.
std::string family_name(const c10::OperatorName& name);

/// Views and the like, whose CUDA kernel is the CPU's own code and touches no data.
bool only_changes_metadata(const c10::OperatorHandle& handle);

/// A tensor's metadata, or any other result as it is.
struct ResultModel {
  enum class Form : std::uint8_t { value, tensor, list };
  Form form = Form::value;
  c10::IValue value;
  c10::ScalarType dtype = c10::kFloat;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
  std::vector<ResultModel> elements;
};

/// What is remembered of an operation on arguments with given metadata.
struct Memo {
  std::optional<std::vector<ResultModel>> results;
  Index signature = kNone;
  Work work;  ///< As the rule gave it for `signature`.
};

/// One call in progress. `Call` is its public face.
struct Invocation {
  Operation& operation;
  std::span<c10::IValue> arguments;

  c10::SmallVector<c10::IValue, 4> results;
  c10::SmallVector<c10::DataPtr, 2> scratch;
  std::size_t destinations_used = 0;
  Memo* memo = nullptr;  ///< Set where the results were inferred, so that the arguments alone identify the call.
  Work work;
  std::optional<double> guess;
  std::vector<std::pair<std::size_t, std::function<at::Tensor()>>> typical;
  SizeMark size_mark;
  bool keeps_values = false;
  bool decomposed = false;
};

/// Calls `visit` with each defined tensor in `value`, which may be a list.
template <typename Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  const auto visit_one = [&](const c10::IValue& element) {
    if (element.isTensor() && element.toTensor().defined()) visit(element.toTensor());
  };
  visit_one(value);
  if (!value.isList()) return;
  for (const c10::IValue& element : value.toListRef()) visit_one(element);
}

/// `value` with each defined tensor in it replaced by `change(tensor)`.
c10::IValue map_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change);

}  // namespace dryfit::device
