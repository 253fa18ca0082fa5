#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "dryfit/workload.h"

namespace dryfit {

/// An optimizer that exists only in Python, such as bitsandbytes' or Muon. Its real code runs.
class LibraryOptimizer {
 public:
  virtual ~LibraryOptimizer() = default;

  virtual void update() = 0;
  /// Under `step_in_backward`, where each parameter has an optimizer of its own.
  virtual void update(const at::Tensor& parameter) = 0;
  [[nodiscard]] virtual std::vector<at::Tensor> state_of(const at::Tensor& parameter) const = 0;
};

/// Executes an `optimizer_source` for a model with these parameters.
using OptimizerMaker =
    std::function<std::unique_ptr<LibraryOptimizer>(const std::string& source, const std::vector<NamedTensor>&)>;
void set_optimizer_maker(OptimizerMaker maker);

/// The Python that makes the options' optimizer from `model` and `lr`; empty if there is none. It defines `optimizer`,
/// or `optimizers`: a list for Muon, and under `step_in_backward` a dict by parameter.
std::string optimizer_source(const Options& options, const Model& model);

/// Null for the optimizers that `Optimizer` carries out itself. Throws UsageError in a program without Python.
std::unique_ptr<LibraryOptimizer> make_library_optimizer(const Options& options, const Model& model);

}  // namespace dryfit
