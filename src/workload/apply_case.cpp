#include "workload/apply_case.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include "base/text.h"
#include "dryfit/error.h"
#include "dryfit/separate.h"
#include "dryfit/units.h"

namespace dryfit {
namespace {

// A pattern that matches a module matches all of its parameters.
bool matches_pattern(const std::string& name, const std::string& pattern) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0 || ::fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
}

void freeze_matching(const std::vector<NamedTensor>& parameters, const std::string& pattern) {
  bool matched = false;
  for (const auto& [name, tensor] : parameters) {
    if (!matches_pattern(name, pattern)) continue;
    tensor.set_requires_grad(false);
    matched = true;
  }
  if (matched) return;
  throw UsageError(fmt::format("--freeze '{}' matches no parameter. {}", printable(pattern),
                               parameters.empty() ? "The model has none."
                                                  : fmt::format("Their names run from {} to {}; * matches any text.",
                                                                parameters.front().name, parameters.back().name)));
}

void differentiate_case(Model& model, const GradientCase& gradient_case, bool strict) {
  const std::vector<ModelPart> parts = model.parts();
  const SeparatedParameters separated = separate_grad_arguments(parts, gradient_case, strict);
  if (const auto reason = skip_case_check(parts, gradient_case)) throw SkippedCase(*reason);
  for (const ClassedParameter& parameter : separated.differentiated) parameter.tensor.set_requires_grad(true);
  for (const ClassedParameter& parameter : separated.frozen) parameter.tensor.set_requires_grad(false);
  model.differentiate_inputs(gradient_case.grad_input);
}

}  // namespace

void apply_case(Model& model, const Options& options) {
  if (!options.gradient_case.empty()) differentiate_case(model, parse_case(options.gradient_case), options.strict);
  if (options.freeze.empty()) return;
  const std::vector<NamedTensor> parameters = model.parameters();
  for (const std::string& pattern : options.freeze) freeze_matching(parameters, pattern);
  if (std::ranges::none_of(parameters, &at::Tensor::requires_grad, &NamedTensor::tensor) &&
      std::ranges::none_of(model.inputs(), &at::Tensor::requires_grad)) {
    throw SkippedCase("--freeze leaves nothing that needs a gradient. Freeze less.");
  }
}

void put_norms_in_eval(Model& model) {
  for (const ModelPart& part : model.parts()) {
    if (is_norm(part)) model.put_in_eval(part.name);
  }
}

std::vector<std::string> assumptions_of(const Model& model, const Options& options) {
  std::vector<std::string> assumptions = model.facts().assumptions;
  if (options.gradient_case.empty()) return assumptions;
  std::vector<ClassedParameter> others = classify_parameters(model.parts());
  std::erase_if(others, [](const ClassedParameter& parameter) { return parameter.kind != ParameterClass::other; });
  if (!others.empty()) {
    assumptions.push_back(fmt::format(
        "{} of the parameter tensors, such as {}, belong to no known kind of layer and are classed as other: the cases "
        "conv, linear and norm leave them frozen.",
        format_count(std::ssize(others)), others.front().name));
  }
  return assumptions;
}

}  // namespace dryfit
