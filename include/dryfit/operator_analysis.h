#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "dryfit/linear_operator.h"
#include "dryfit/operator_report.h"

namespace dryfit {

/// Calls `function` `number` times, waiting for the GPU after each, and sums up all calls but the first `ignore_n`.
/// `clock` gives seconds; by default it is the monotonic one.
OperatorTiming custom_timeit(const std::function<void()>& function, std::int64_t number = 100,
                             std::int64_t ignore_n = 0, const std::function<double()>& clock = {});

/// What is done with an operator and a vector: "mv", "inv", or a function of your own.
class Method {
 public:
  using Function = std::function<at::Tensor(const Operator& matrix, const at::Tensor& vector)>;

  Method(const char* name) : Method(std::string(name)) {}
  Method(const std::string& name, const SolveOptions& options = {});
  template <std::invocable<const Operator&, const at::Tensor&> Callable>
  Method(Callable function) : function_(std::move(function)) {}

  at::Tensor operator()(const Operator& matrix, const at::Tensor& vector) const;

 private:
  Function function_;
};

/// An operator as a function of the tensors theta.
class Parametrisation {
 public:
  virtual ~Parametrisation() = default;
  [[nodiscard]] virtual Tensors theta_base() const = 0;
  [[nodiscard]] virtual Operator reconstruct_operator(const Tensors& theta) const = 0;
  /// How many of the last tensors of theta are not differentiated.
  [[nodiscard]] virtual std::size_t fixed_count() const { return 0; }
};

/// The parametrisation whose theta is the operator's own parameters.
std::shared_ptr<const Parametrisation> parametrise(const Operator& matrix);

/// Makes an operator from an earlier one and theta. The earlier one may be a copy on the virtual GPU, and only theta
/// is differentiated. `theta_base()` is `theta` followed by the operator's own parameters.
std::shared_ptr<const Parametrisation> parametrise(
    const Operator& matrix, Tensors theta,
    std::function<Operator(const Operator& matrix, const Tensors& theta)> reconstruct);

/// A figure for the sum of the output alone, and for that sum together with its gradient in theta. The gradient of a
/// complex sum is that of its real part.
template <typename Figure>
struct WithGradient {
  Figure value;
  Figure value_and_grad;
};

/// The sum of the output and its gradient as a function of theta, with the memory that this takes.
struct ParametrisedGrad {
  std::function<std::pair<at::Tensor, Tensors>(const Tensors& theta)> value_and_grad;
  WithGradient<OperatorMemory> memory;
};

/// Memory is worked out on a virtual GPU, from shapes alone, so an operator may be on the meta device. Time is measured
/// where the operator's tensors are.
class OperatorAnalysis {
 public:
  explicit OperatorAnalysis(std::string gpu = std::string(kDefaultGpu)) : gpu_(std::move(gpu)) {}
  virtual ~OperatorAnalysis() = default;

  /// The vector that the method gets. By default, ones.
  [[nodiscard]] virtual at::Tensor make_vector(const Operator& matrix) const;

  [[nodiscard]] OperatorMemory analyze_memory(const Operator& matrix, const Method& method) const;
  [[nodiscard]] OperatorTiming analyze_timing(const Operator& matrix, const Method& method,
                                              std::int64_t n_samples = 100, std::int64_t ignore_n = 1) const;
  [[nodiscard]] WithGradient<OperatorMemory> analyze_grad_memory(const Parametrisation& parametrisation,
                                                                 const Method& method) const;
  [[nodiscard]] WithGradient<OperatorTiming> analyze_grad_timing(const Parametrisation& parametrisation,
                                                                 const Method& method, std::int64_t n_samples = 100,
                                                                 std::int64_t ignore_n = 1) const;
  [[nodiscard]] ParametrisedGrad make_memory_parametrised_grad(std::shared_ptr<const Parametrisation> parametrisation,
                                                               const Method& method) const;

 private:
  std::string gpu_;
};

/// Makes an operator of `size` columns, with the dtype and on the device of `like`.
using OperatorFactory = std::function<Operator(std::int64_t size, at::TensorOptions like)>;

/// Makes a KIND available to `dryfit operator`. A name that is taken is refused.
void register_operator(const std::string& kind, OperatorFactory factory);
/// For a frontend that can load FILE.py:FUNCTION.
void set_operator_source(std::function<OperatorFactory(const std::string& spec)> source);

OperatorReport analyze_operator(std::string_view name, const OperatorFactory& factory, const OperatorOptions& options);

}  // namespace dryfit
