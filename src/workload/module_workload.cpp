#include "dryfit/module_workload.h"

#include <c10/util/Type.h>
#include <cxxabi.h>
#include <fmt/format.h>

#include <limits>
#include <unordered_set>

#include "base/text.h"
#include "dryfit/checkpoint.h"
#include "dryfit/error.h"
#include "workload/apply_case.h"

namespace dryfit {
namespace {

std::vector<NamedTensor> distinct(const torch::OrderedDict<std::string, at::Tensor>& tensors) {
  std::vector<NamedTensor> list;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const auto& item : tensors) {
    if (item.value().defined() && seen.insert(item.value().unsafeGetTensorImpl()).second)
      list.push_back({item.key(), item.value()});
  }
  return list;
}

// The ABI's type information lists the bases, which spares including every layer's header to try a cast.
void add_type_names(const std::type_info& type, std::vector<std::string>& names) {
  names.emplace_back(plain_type_name(c10::demangle(type.name())));
  if (const auto* single = dynamic_cast<const abi::__si_class_type_info*>(&type)) {
    add_type_names(*single->__base_type, names);
  } else if (const auto* several = dynamic_cast<const abi::__vmi_class_type_info*>(&type)) {
    for (const auto& base : c10::ArrayRef(&several->__base_info[0], several->__base_count))
      add_type_names(*base.__base_type, names);
  }
}

ModelPart part_of(const std::string& name, const torch::nn::Module& module) {
  ModelPart part = {.name = name, .parameters = distinct(module.named_parameters(/*recurse=*/false))};
  add_type_names(typeid(module), part.types);
  return part;
}

/// Remembers a module's state, and puts it back when it is destroyed.
class Loan {
 public:
  explicit Loan(const std::shared_ptr<torch::nn::Module>& module) {
    for (const auto& part : module->modules()) modes_.emplace_back(part, part->is_training());
    for (const auto& tensors : {module->named_parameters(), module->named_buffers()}) {
      for (auto& [name, tensor] : distinct(tensors)) {
        originals_.push_back({tensor, tensor.variable_data(), std::exchange(tensor.mutable_grad(), {}),
                              tensor.requires_grad(), tensor.is_inference() ? 0 : tensor._version()});
      }
    }
  }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  ~Loan() {
    for (Original& original : originals_) {
      original.tensor.set_data(original.data);
      original.tensor.mutable_grad() = original.gradient;
      original.tensor.set_requires_grad(original.requires_grad);
      // A graph that the user still holds would take the virtual updates for changes to its weights.
      if (!original.tensor.is_inference()) {
        c10::VariableVersion counter = original.tensor.unsafeGetTensorImpl()->version_counter();
        counter.set_version(original.version);
      }
    }
    for (const auto& [part, training] : modes_) part->train(training);  // Parents come first, and set their children.
  }

 private:
  struct Original {
    at::Tensor tensor;
    at::Tensor data;
    at::Tensor gradient;
    bool requires_grad;
    std::int64_t version;
  };
  std::vector<Original> originals_;
  std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> modes_;
};

class ModuleModel final : public Model {
 public:
  ModuleModel(Program program, c10::Device device)
      : program_(std::move(program)), loan_(program_.module), device_(device) {
    convert([&](const at::Tensor& tensor) {
      return tensor.to(device, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
    });
  }

  [[nodiscard]] std::vector<NamedTensor> parameters() const override {
    return distinct(program_.module->named_parameters());
  }
  [[nodiscard]] std::vector<NamedTensor> buffers() const override { return distinct(program_.module->named_buffers()); }
  [[nodiscard]] std::vector<at::Tensor> inputs() const override { return program_.inputs; }
  [[nodiscard]] ModelFacts facts() const override { return program_.facts; }
  [[nodiscard]] std::vector<ModelPart> parts() const override { return parts_of(*program_.module); }

  void cast(c10::ScalarType dtype) override {
    convert([&](const at::Tensor& tensor) { return tensor.is_floating_point() ? tensor.to(dtype) : tensor; });
  }

  void apply_technique(const std::string& name, const std::string& value) override {
    if (name == "lora")
      throw UsageError("--lora needs peft, which adapts Python models only. Put the adapters in the C++ model itself.");
    if (name != "checkpoint" && name != "checkpoint-blocks") Model::apply_technique(name, value);
    checkpointed_ = value.empty() ? std::numeric_limits<std::int64_t>::max() : std::stoll(value);
  }

  void parallelize(const std::string& /*kind*/, std::optional<c10::ScalarType> /*mixed*/) override {
    throw UsageError("--world-size runs torch.distributed's own wrappers, which take Python models only.");
  }

  void set_training(bool training) override { program_.module->train(training); }
  void put_in_eval(const std::string& part) override { program_.module->named_modules()[part]->eval(); }

  void differentiate_inputs(bool wanted) override {
    std::vector<at::Tensor>& inputs = program_.inputs;
    if (tokens_.defined()) inputs[0] = std::exchange(tokens_, {});
    for (const at::Tensor& input : inputs) input.set_requires_grad(false);
    if (!wanted) return;
    if (!inputs.empty() && program_.embed) tokens_ = std::exchange(inputs[0], program_.embed(inputs[0]).detach());
    if (inputs.empty() || !can_have_gradient(inputs[0])) {
      throw SkippedCase("The first input is not floating-point, so it has no gradient. Give the Program an `embed`.");
    }
    inputs[0].set_requires_grad(true);
  }

  at::Tensor loss(const std::vector<at::Tensor>& inputs) override {
    const Scope root("", program_.module->name());
    const at::Tensor output = forward(inputs);
    return program_.loss ? program_.loss(output, inputs) : output.sum();
  }

  void predict(const std::vector<at::Tensor>& inputs) override {
    const Scope root("", program_.module->name());
    forward(inputs);
  }

 private:
  at::Tensor forward(const std::vector<at::Tensor>& inputs) {
    const BlockPolicy policy(checkpointed_);
    at::Tensor output = program_.forward(inputs);
    program_.facts.blocks = policy.blocks_run();
    if (checkpointed_ > 0 && policy.blocks_run() == 0) {
      throw UsageError(
          "--checkpoint found no block in this C++ model. Run its repeated blocks with dryfit::call_block.");
    }
    return output;
  }

  void convert(const std::function<at::Tensor(const at::Tensor&)>& change) {
    const at::NoGradGuard no_gradients;
    for (const auto& tensors : {parameters(), buffers()}) {
      for (const auto& [name, tensor] : tensors) tensor.set_data(change(tensor));
    }
    program_.module->to(device_);  // Recurrent layers flatten their weights in this.
    for (at::Tensor& input : program_.inputs) input = change(input).detach().requires_grad_(input.requires_grad());
  }

  Program program_;
  Loan loan_;
  c10::Device device_;
  at::Tensor tokens_;  // While their embeddings are fed.
  std::int64_t checkpointed_ = 0;
};

class ModuleWorkload final : public Workload {
 public:
  ModuleWorkload(std::string name, ProgramFactory factory) : name_(std::move(name)), factory_(std::move(factory)) {}

  [[nodiscard]] std::string name() const override { return name_; }

  [[nodiscard]] std::unique_ptr<Model> build(const Options& options, c10::Device device) const override {
    Program program = factory_(options, device);
    const auto is_defined = [](const at::Tensor& input) { return input.defined(); };
    if (!program.module || !program.forward || !std::ranges::all_of(program.inputs, is_defined)) {
      throw UsageError(fmt::format("The Program of {} needs a module, a forward function and defined inputs.", name_));
    }
    const bool has_batch =
        !program.inputs.empty() && program.inputs[0].dim() > 0 && program.inputs[0].size(0) == options.batch;
    if (!program.facts.batch && has_batch) program.facts.batch = options.batch;
    return std::make_unique<ModuleModel>(std::move(program), device);
  }

 private:
  std::string name_;
  ProgramFactory factory_;
};

}  // namespace

std::vector<ModelPart> parts_of(const torch::nn::Module& module) {
  std::vector<ModelPart> parts = {part_of("", module)};
  std::unordered_set<const torch::nn::Module*> seen;
  for (const auto& item : module.named_modules("", /*include_self=*/false)) {
    if (seen.insert(item.value().get()).second) parts.push_back(part_of(item.key(), *item.value()));
  }
  return parts;
}

std::shared_ptr<const Workload> make_workload(std::string name, ProgramFactory factory) {
  return std::make_shared<ModuleWorkload>(std::move(name), std::move(factory));
}

}  // namespace dryfit
