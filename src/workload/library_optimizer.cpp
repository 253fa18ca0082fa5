#include "workload/library_optimizer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/options/choices.h"
#include "dryfit/error.h"

namespace dryfit {
namespace {

OptimizerMaker& optimizer_maker() {
  static auto* const maker = new OptimizerMaker();  // It holds Python objects, which must not outlive the interpreter.
  return *maker;
}

// Muon is for the hidden layers' matrices. These are the others: the embeddings' and the output layer's.
std::vector<std::string> outer_matrices(const Model& model) {
  std::vector<at::Tensor> outer;
  at::Tensor last_linear;
  for (const ModelPart& part : model.parts()) {
    const auto is = [&](const char* type) { return std::ranges::count(part.types, type) > 0; };
    const auto weight = std::ranges::find(part.parameters, "weight", &NamedTensor::name);
    if (weight == part.parameters.end() || part.name.find("lora_") != std::string::npos) continue;
    if (is("Embedding") || is("EmbeddingBag")) outer.push_back(weight->tensor);
    if (is("Linear")) last_linear = weight->tensor;
  }
  outer.push_back(last_linear);
  std::vector<std::string> names;
  for (const NamedTensor& parameter : model.parameters()) {
    const auto is_it = [&](const at::Tensor& other) { return other.is_same(parameter.tensor); };
    if (parameter.tensor.requires_grad() && std::ranges::any_of(outer, is_it)) names.push_back(parameter.name);
  }
  return names;
}

std::string muon_source(const Options& options, const Model& model) {
  const std::string choice = fmt::format(
      "def kind_for(name, p):  # Muon takes only the hidden layers' matrices.\n"
      "    return torch.optim.Muon if p.ndim == 2 and name not in {} else torch.optim.AdamW\n"
      "kinds = {{p: kind_for(name, p) for name, p in model.named_parameters() if p.requires_grad}}\n",
      outer_matrices(model));
  if (options.step_in_backward) return choice + "optimizers = {p: kind([p], lr=lr) for p, kind in kinds.items()}\n";
  return choice +
         "optimizers = [kind([p for p in kinds if kinds[p] is kind], lr=lr) for kind in "
         "dict.fromkeys(kinds.values())]\n";
}

}  // namespace

void set_optimizer_maker(OptimizerMaker maker) { optimizer_maker() = std::move(maker); }

std::string optimizer_source(const Options& options, const Model& model) {
  using Rule = OptimizerChoice::Rule;
  constexpr std::array kClasses = {"", "SGD", "SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "AdamW8bit", "Adafactor"};
  constexpr std::array kForms = {"", ", foreach=True", ", fused=True", ", foreach=False"};
  const OptimizerChoice choice = parse_optimizer(options.optimizer);
  if (options.inference || choice.rule == Rule::none) return "";
  if (choice.rule == Rule::muon) return muon_source(options, model);
  const bool is_8bit = choice.rule == Rule::adamw_8bit;
  const std::string call = fmt::format(
      "{}.optim.{}({}, lr=lr{}{})", is_8bit ? "bitsandbytes" : "torch",
      kClasses.at(static_cast<std::size_t>(choice.rule)), options.step_in_backward ? "[p]" : "model.parameters()",
      choice.rule == Rule::sgd_momentum ? ", momentum=0.9" : "", kForms.at(static_cast<std::size_t>(choice.form)));
  const std::string imports = is_8bit ? "import bitsandbytes\n" : "";
  if (!options.step_in_backward) return fmt::format("{}optimizer = {}\n", imports, call);
  return fmt::format("{}optimizers = {{p: {} for p in model.parameters() if p.requires_grad}}\n", imports, call);
}

std::unique_ptr<LibraryOptimizer> make_library_optimizer(const Options& options, const Model& model) {
  if (options.inference || !parse_optimizer(options.optimizer).is_from_library()) return nullptr;
  if (!optimizer_maker()) {
    throw UsageError(fmt::format(
        "The optimizer {} exists only in Python. Use the dryfit command, or another optimizer.", options.optimizer));
  }
  return optimizer_maker()(optimizer_source(options, model), model.parameters());
}

}  // namespace dryfit
