#include "device/rules/rules.h"

#include <fmt/format.h>

#include <ranges>

#include "device/dispatch/operation.h"
#include "device/session.h"

namespace dryfit {
namespace device {
namespace {

RuleTable& rule_table() {
  // Never destroyed: a user's rule may hold objects of an interpreter that has already gone.
  static RuleTable* const table = [] {
    auto* built = new RuleTable();
    for (const auto add :
         {add_attention_rules,    add_collective_rules,    add_convolution_rules,    add_data_dependent_rules,
          add_distance_rules,     add_embedding_rules,     add_encoder_rules,        add_indexing_rules,
          add_linalg_rules,       add_loss_rules,          add_matmul_rules,         add_memory_rules,
          add_multi_tensor_rules, add_normalization_rules, add_point_to_point_rules, add_pointwise_rules,
          add_recurrent_rules,    add_reduction_rules,     add_sorting_rules,        add_spatial_rules,
          add_transfer_rules}) {
      add(*built);
    }
    built->count_all_as_checked();
    return built;
  }();
  return *table;
}

bool allows_tf32(at::Float32Op operation) {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, operation) == at::Float32Precision::TF32;
}

}  // namespace

void RuleTable::add(std::initializer_list<std::string_view> names, const Rule& rule) {
  for (const std::string_view name : names) {
    rules_[fmt::format("{}{}", name.find("::") == std::string_view::npos ? "aten::" : "", name)] = rule;
  }
}

void RuleTable::count_all_as_checked() {
  for (auto& [name, rule] : rules_) rule.checked = true;
}

std::vector<std::string> RuleTable::names() const {
  const auto keys = std::views::keys(rules_);
  std::vector<std::string> sorted(keys.begin(), keys.end());
  std::ranges::sort(sorted);
  return sorted;
}

const Rule* RuleTable::find(const c10::OperatorName& name) const {
  const std::string overload = name.overload_name.empty() ? "default" : name.overload_name;
  for (const std::string& key : {name.name + "." + overload, name.name, family_name(name)}) {
    if (const auto found = rules_.find(key); found != rules_.end()) return &found->second;
  }
  return nullptr;
}

const Rule* find_rule(const c10::OperatorName& name) { return rule_table().find(name); }

bool composite_on_cuda(std::string_view name) {
  constexpr std::array kNames = {"aten::_stack", "aten::narrow_copy", "aten::native_channel_shuffle",
                                 "aten::pixel_shuffle", "aten::pixel_unshuffle"};
  return std::ranges::find(kNames, name) != kNames.end();
}

c10::DataPtr temporary(std::int64_t bytes) { return virtual_allocator().allocate(bytes); }

bool matmul_allows_tf32() { return allows_tf32(at::Float32Op::MATMUL); }
bool cudnn_allows_tf32() { return allows_tf32(at::Float32Op::CONV); }

std::string arithmetic_for(const Gpu& gpu, c10::ScalarType dtype, bool allows_tf32) {
  const bool has_ampere_types = gpu.architecture() >= 80;
  if (dtype == at::kDouble || dtype == at::kComplexDouble) return "fp64";
  if (dtype == at::kHalf) return "fp16";
  if (c10::elementSize(dtype) == 1) return c10::isFloatingType(dtype) ? "fp8" : "int8";
  if (dtype == at::kBFloat16) return has_ampere_types ? "bf16" : "fp32";
  return allows_tf32 && has_ampere_types ? "tf32" : "fp32";
}

void decompose(Call& call, c10::DispatchKey composite) {
  const Invocation& invocation = call.invocation();
  std::vector<c10::IValue> stack(invocation.arguments.begin(), invocation.arguments.end());
  invocation.operation.handle.callBoxedForDispatchKey(composite, stack);
  call.returns(std::move(stack));
  call.decomposed();
}

std::int64_t radix_sort_bytes(std::int64_t count, std::int64_t key_bytes, std::int64_t payload_bytes) {
  // A second buffer for keys and payloads, plus the tiles' histograms.
  constexpr std::int64_t kFixedBytes = 5000;
  return (count * (key_bytes + payload_bytes)) + (count * 3 / 10) + kFixedBytes;
}

}  // namespace device

std::vector<std::string> rule_names() {
  const device::DeviceLock lock;
  return device::rule_table().names();
}

void register_rule(std::string_view operation, const Rule& rule) {
  const device::DeviceLock lock;
  device::rule_table().add({operation}, rule);
  if (device::Session::current() != nullptr) device::session().interception().look_rules_up_again();
}

}  // namespace dryfit
