#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dryfit/model_facts.h"
#include "dryfit/options.h"

namespace dryfit {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

/// One module of a model.
struct ModelPart {
  std::string name;                     ///< The full dotted name; empty for the root.
  std::vector<std::string> types;       ///< Its class, then the bases, unqualified: "Conv2d".
  std::vector<NamedTensor> parameters;  ///< Those it owns itself, under their short names.
};

/// A model and its inputs, on one device. There is one adapter for LibTorch modules, and one for Python's.
/// An adapter refuses what it cannot do with a UsageError.
class Model {
 public:
  virtual ~Model() = default;

  /// A tied tensor is listed once.
  [[nodiscard]] virtual std::vector<NamedTensor> parameters() const = 0;
  [[nodiscard]] virtual std::vector<NamedTensor> buffers() const = 0;
  /// Every tensor that a step reads, targets included.
  [[nodiscard]] virtual std::vector<at::Tensor> inputs() const = 0;
  [[nodiscard]] virtual ModelFacts facts() const = 0;
  /// Every module, in registration order.
  [[nodiscard]] virtual std::vector<ModelPart> parts() const = 0;

  /// Casts the floating-point parameters, buffers and inputs.
  virtual void cast(c10::ScalarType dtype) = 0;
  /// Spreads it over the open virtual GPU's job: "ddp", "fsdp" or "tp". `mixed` is autocast's dtype, if any.
  virtual void parallelize(const std::string& kind, std::optional<c10::ScalarType> mixed) = 0;
  virtual void set_training(bool training) = 0;
  virtual void put_in_eval(const std::string& part) = 0;
  /// Whether the inputs, but no targets, need a gradient. If so, a language model is fed embeddings in place of ids.
  virtual void differentiate_inputs(bool wanted) = 0;

  /// Runs forward and loss on tensors that stand for `inputs()`, and drops the outputs.
  virtual at::Tensor loss(const std::vector<at::Tensor>& inputs) = 0;
  /// Runs forward alone, without targets.
  virtual void predict(const std::vector<at::Tensor>& inputs) = 0;
  virtual void backward(const at::Tensor& loss) { loss.backward(); }

  /// Carries out an option that changes the model, such as "lora" with "16"; a switch has an empty value. By default,
  /// every one is refused.
  virtual void apply_technique(const std::string& name, const std::string& value);
};

/// Builds a model afresh. It never changes anything that its caller owns.
class Workload {
 public:
  virtual ~Workload() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  /// Reads `batch`, `seq` and `input`, and refuses those it cannot honour. dryfit applies the other options.
  [[nodiscard]] virtual std::unique_ptr<Model> build(const Options& options, c10::Device device) const = 0;
};

}  // namespace dryfit
