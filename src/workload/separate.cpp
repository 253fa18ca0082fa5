#include "dryfit/separate.h"

#include <fmt/format.h>

#include <unordered_set>

#include "base/text.h"
#include "dryfit/error.h"
#include "dryfit/units.h"
#include "workload/apply_case.h"

namespace dryfit {
namespace {

using TensorSet = std::unordered_set<const c10::TensorImpl*>;

// "BatchNorm2d" gives "BatchNorm".
std::string_view without_dimension(std::string_view type) {
  const bool has_one = type.ends_with("1d") || type.ends_with("2d") || type.ends_with("3d");
  return has_one ? type.substr(0, type.size() - 2) : type;
}

bool is_one_of(const ModelPart& part, std::initializer_list<std::string_view> types) {
  return std::ranges::any_of(part.types, [&](const std::string& type) {
    return std::ranges::find(types, without_dimension(type)) != types.end();
  });
}

ParameterClass class_of(const ModelPart& part, std::string_view name) {
  using enum ParameterClass;
  const bool is_bias = name.find("bias") != std::string_view::npos;
  const bool is_weight = !is_bias && name.find("weight") != std::string_view::npos;
  if (is_norm(part)) return is_bias || name == "beta" ? norm_bias : norm_weights;
  if (!is_bias && !is_weight) return other;
  if (is_one_of(part, {"Conv", "ConvTranspose"})) return is_bias ? conv_bias : conv_weights;
  const bool is_projection = is_one_of(part, {"MultiheadAttention"}) && name.find("proj") != std::string_view::npos;
  // Transformers' Conv1D is a linear layer that stores its weight transposed.
  if (is_projection || is_one_of(part, {"Linear", "Bilinear", "Conv1D"})) return is_bias ? linear_bias : linear_weights;
  return is_weight && is_one_of(part, {"Embedding", "EmbeddingBag"}) ? embed_weights : other;
}

// A parametrization, such as weight norm, moves LAYER.weight to LAYER.parametrizations.weight.original.
ParameterClass class_of(const std::vector<ModelPart>& parts, const ModelPart& part, std::string_view name) {
  const std::size_t at = part.name.rfind("parametrizations.");
  if (at == std::string::npos || !is_one_of(part, {"ParametrizationList"})) return class_of(part, name);
  const auto layer = std::ranges::find(parts, part.name.substr(0, at > 0 ? at - 1 : 0), &ModelPart::name);
  return class_of(layer == parts.end() ? part : *layer, part.name.substr(at));
}

TensorSet owned_by_quarter(const std::vector<ModelPart>& parts, bool first) {
  std::vector<const ModelPart*> owners;
  for (const ModelPart& part : parts) {
    if (!part.parameters.empty()) owners.push_back(&part);
  }
  if (!first) std::ranges::reverse(owners);
  owners.resize(ceil_div(std::ssize(owners), 4));
  TensorSet owned;
  for (const ModelPart* owner : owners) {
    for (const auto& [name, tensor] : owner->parameters) owned.insert(tensor.unsafeGetTensorImpl());
  }
  return owned;
}

}  // namespace

bool is_norm(const ModelPart& part) {
  // Libraries write their own norms, such as LlamaRMSNorm, on no common base.
  return std::ranges::any_of(part.types,
                             [](const std::string& type) { return without_dimension(type).ends_with("Norm"); });
}

std::vector<ClassedParameter> classify_parameters(const std::vector<ModelPart>& parts) {
  std::vector<ClassedParameter> classed;
  TensorSet seen;
  for (const ModelPart& part : parts) {
    for (const auto& [name, tensor] : part.parameters) {
      if (!seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
      classed.push_back({part.name.empty() ? name : part.name + "." + name, tensor, class_of(parts, part, name)});
    }
  }
  return classed;
}

SeparatedParameters separate_grad_arguments(const std::vector<ModelPart>& parts, const GradientCase& gradient_case,
                                            bool strict) {
  if (gradient_case.surgical_first && gradient_case.surgical_last) {
    throw UsageError("A case cannot have both surgical_first and surgical_last. Drop one of them.");
  }
  const bool is_surgical = gradient_case.surgical_first || gradient_case.surgical_last;
  const TensorSet quarter = owned_by_quarter(parts, gradient_case.surgical_first);
  SeparatedParameters separated;
  for (ClassedParameter& parameter : classify_parameters(parts)) {
    if (strict && parameter.kind == ParameterClass::other) {
      throw UsageError(fmt::format(
          "{} belongs to no linear, convolution, norm or embedding layer. Without --strict it is classed as other.",
          printable(parameter.name)));
    }
    const bool wanted = gradient_case.differentiates(parameter.kind) && can_have_gradient(parameter.tensor) &&
                        (!is_surgical || quarter.contains(parameter.tensor.unsafeGetTensorImpl()));
    (wanted ? separated.differentiated : separated.frozen).push_back(std::move(parameter));
  }
  return separated;
}

SeparatedParameters separate_surgical(const std::vector<ModelPart>& parts, bool first) {
  return separate_grad_arguments(parts, parse_case(first ? "surgical-first" : "surgical-last"));
}

std::optional<std::string> skip_case_check(const std::vector<ModelPart>& parts, const GradientCase& gradient_case) {
  if (gradient_case.grad_input || !separate_grad_arguments(parts, gradient_case).differentiated.empty()) return {};
  return "The model has no parameter that this case differentiates, so nothing needs a gradient.";
}

}  // namespace dryfit
