#include "device/dispatch/operation.h"

#include "device/values/bounds.h"

namespace dryfit::device {
namespace {

bool names_in_place_form(std::string_view name) { return name.ends_with('_') && !name.ends_with("__"); }

}  // namespace

std::string family_name(const c10::OperatorName& name) {
  return names_in_place_form(name.name) ? name.name.substr(0, name.name.size() - 1) : name.name;
}

bool only_changes_metadata(const c10::OperatorHandle& handle) {
  const std::vector<c10::Argument>& returns = handle.schema().returns();
  const bool is_view = !returns.empty() && returns[0].alias_info() != nullptr && !returns[0].alias_info()->isWrite();
  return handle.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
         (is_view || handle.schema().name() == "aten::is_set_to");
}

Operation::Operation(const c10::OperatorHandle& operator_handle, Rule operation_rule, bool is_own_rule)
    : handle(operator_handle),
      rule(std::move(operation_rule)),
      has_own_rule(is_own_rule),
      name(handle.schema().name().substr(handle.schema().name().rfind(':') + 1)),
      random(handle.hasTag(at::Tag::nondeterministic_seeded)),
      data_dependent_shape(handle.hasTag(at::Tag::dynamic_output_shape)),
      ignores_scalar_values(handle.hasTag(at::Tag::pointwise) || name.starts_with("_foreach_") ||
                            name.starts_with("_fused_")),
      bounds_rule(bounds_rule_for(family_name(handle.operator_name()))) {
  const std::vector<c10::Argument>& arguments = handle.schema().arguments();
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const c10::AliasInfo* alias = arguments[index].alias_info();
    if (alias == nullptr || !alias->isWrite()) continue;
    written.push_back(index);
    if (arguments[index].is_out()) destinations.push_back(index);
  }
  has_out = !destinations.empty();
  const std::vector<c10::Argument>& returns = handle.schema().returns();
  in_place =
      !has_out && !written.empty() && written[0] == 0 && returns.size() == 1 && returns[0].alias_info() != nullptr;
  if (in_place) destinations.push_back(0);
}

bool Operation::only_writes(std::size_t argument) const {
  return (has_out || rule.overwrites) && std::ranges::find(destinations, argument) != destinations.end();
}

c10::IValue map_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(map_tensors(element, change));
  return list;
}

}  // namespace dryfit::device
