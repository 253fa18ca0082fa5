#include <algorithm>
#include <span>

#include "base/text.h"
#include "core/analysis/analysis.h"

namespace dryfit {
namespace {

bool is_backward(Phase phase) { return phase == Phase::backward || phase == Phase::recompute; }

}  // namespace

ModuleFinder::ModuleFinder(const Recording& recording) {
  for (Index index = 0; index < std::ssize(recording.modules); ++index) {
    by_name_.emplace(recording.modules[index].name, index);
  }
}

Index ModuleFinder::owner_of(std::string_view tensor_name) const {
  while (!tensor_name.empty()) {
    const std::size_t dot = tensor_name.rfind('.');
    tensor_name = tensor_name.substr(0, dot == std::string_view::npos ? 0 : dot);
    if (const auto found = by_name_.find(tensor_name); found != by_name_.end()) return found->second;
  }
  return kNone;
}

bool has_compiled_kernels(const Recording& recording) {
  const auto is_inductors = [](const Signature& signature) { return signature.name.starts_with("triton_"); };
  return std::ranges::any_of(recording.signatures, is_inductors);
}

std::string fold_repeats(std::string_view name) {
  std::vector<std::string> parts = split(name, '.');
  // A number at the end is more often a Sequential's unlike layers than a repeated block.
  for (std::size_t index = 0; index + 1 < parts.size(); ++index) {
    if (!parts[index].empty() && parts[index].find_first_not_of("0123456789") == std::string::npos) parts[index] = "*";
  }
  return join(parts, ".");
}

ModelSummary summarize_model(const Recording& recording, const std::vector<LiveBlock>& at_peak) {
  ModelSummary model;
  for (Index index = 0; index < std::ssize(recording.modules); ++index) {
    model.layers.push_back({.name = recording.module_name(index), .type = recording.modules[index].type});
  }
  const ModuleFinder finder(recording);
  for (const Parameter& parameter : recording.parameters) {
    model.parameters += parameter.elements;
    if (parameter.trainable) model.trainable_parameters += parameter.elements;
    if (const Index owner = finder.owner_of(parameter.name); owner != kNone) {
      model.layers[owner].parameters += parameter.elements;
    }
  }
  for (const LiveBlock& block : at_peak) {
    if (block.module != kNone) model.layers[block.module].at_peak_bytes += block.allocation->block_bytes;
  }
  bool in_first_pass = true;  // Later micro-batches repeat the first.
  for (const Event& event : events_of(recording, recording.steady_step())) {
    if (is_backward(event.phase) && model.activation_elements > 0) in_first_pass = false;
    if (event.module == kNone) continue;
    Layer& layer = model.layers[event.module];
    if (event.kind == EventKind::module_output && in_first_pass) {
      ++layer.calls;
      layer.activation_elements += event.value;
      model.activation_elements += event.value;
    } else if (event.kind == EventKind::operation) {
      (is_backward(event.phase) ? layer.backward_flops : layer.forward_flops) +=
          recording.signatures[event.subject].work.flops;
    }
  }
  return model;
}

FlopSummary count_flops(const Recording& recording) {
  FlopSummary flops;
  for (const Event& event : events_of(recording, recording.steady_step())) {
    if (event.kind != EventKind::operation) continue;
    const double count = recording.signatures[event.subject].work.flops;
    if (event.phase == Phase::forward) flops.forward += count;
    if (event.phase == Phase::recompute) flops.recomputed += count;
    if (is_backward(event.phase)) flops.backward += count;
  }
  return flops;
}

}  // namespace dryfit
