// `dryfit operator`: the cost of one kind of operator at each of some sizes.

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>

#include <map>
#include <set>

#include "base/text.h"
#include "dryfit/error.h"
#include "dryfit/units.h"
#include "dryfit/version.h"
#include "measure/real_machine.h"
#include "operators/analysis.h"
#include "operators/checks.h"
#include "workload/random_state.h"
#include "workload/torch_errors.h"

namespace dryfit {
namespace operators {
namespace {

c10::ScalarType parse_dtype(std::string_view name) {
  const std::map<std::string, c10::ScalarType> dtypes = {{"float32", at::kFloat},
                                                         {"float64", at::kDouble},
                                                         {"float16", at::kHalf},
                                                         {"bfloat16", at::kBFloat16},
                                                         {"fp32", at::kFloat},
                                                         {"fp64", at::kDouble},
                                                         {"fp16", at::kHalf},
                                                         {"bf16", at::kBFloat16},
                                                         {"complex64", at::kComplexFloat},
                                                         {"complex128", at::kComplexDouble}};
  if (const auto found = dtypes.find(lower_case(name)); found != dtypes.end()) return found->second;
  throw UsageError(fmt::format("Unknown dtype '{}'. Give float32, float64, float16, bfloat16, complex64 or complex128.",
                               printable(name)));
}

Method method_of(const OperatorOptions& options) {
  SolveOptions solving{.solver = options.solver, .rtol = options.rtol};
  solving.max_iterations = options.max_iterations.value_or(solving.max_iterations);
  if (options.method == "mv" && (options.solver != "auto" || options.rtol || options.max_iterations)) {
    throw UsageError("--solver, --rtol and --max-iterations apply to a solve. Add --method inv.");
  }
  return {options.method, solving};
}

std::set<std::int64_t> sizes_of(const OperatorOptions& options) {
  std::set<std::int64_t> sizes(options.sizes.begin(), options.sizes.end());
  if (sizes.empty() || *sizes.begin() < 1) throw UsageError("--size needs one or more sizes of at least 1.");
  if (options.samples.value_or(1) < 1) throw UsageError("--samples must be at least 1. For no time, use --no-timing.");
  return sizes;
}

/// Everything that one size's figures share, on one device.
struct Subject {
  Subject(const OperatorFactory& factory, std::int64_t size, at::TensorOptions like)
      : matrix(factory(size, like)),
        parametrisation(parametrise(matrix)),
        vector(OperatorAnalysis().make_vector(matrix)) {
    if (vector.device().type() != like.device().type() || vector.dtype() != like.dtype()) {
      throw UsageError(fmt::format(
          "The operator is {}, but {} on {} was asked for. Leave its dtype and device to dryfit, or give --dtype.",
          describe(*matrix), dtype_name(like.dtype().toScalarType()), like.device().str()));
    }
  }

  [[nodiscard]] Application application(const Method& method, bool with_gradient) const {
    if (!with_gradient) return applying(matrix, method, vector);
    return [kept = parametrisation, work = differentiating(*parametrisation, matrix->parameters(), method, vector)] {
      return work();
    };
  }

  Operator matrix;
  std::shared_ptr<const Parametrisation> parametrisation;
  at::Tensor vector;
};

OperatorTiming time_within_budget(const Application& application, std::optional<std::int64_t> samples) {
  constexpr double kBudgetSeconds = 1;
  const double first_seconds = custom_timeit(application, 1).mean;
  if (samples) return custom_timeit(application, *samples);
  // The first call also starts threads and libraries, so a second one tells the pace.
  const double seconds = first_seconds < kBudgetSeconds ? custom_timeit(application, 1).mean : first_seconds;
  return custom_timeit(application, std::llround(std::clamp(kBudgetSeconds / seconds, 3.0, 100.0)));
}

void add_times(OperatorRow& row, const OperatorFactory& factory, at::TensorOptions like,
               const OperatorOptions& options) {
  // Building an operator can take a second copy of it.
  const std::int64_t needed = std::max(row.gradient.memory_bytes.peak, 2 * row.value.memory_bytes.argument);
  if (const std::int64_t free = free_host_bytes(); like.device().is_cpu() && needed > free) {
    row.not_timed =
        fmt::format("that takes {}, and this machine has {} free.", format_bytes(needed), format_bytes(free));
    return;
  }
  const c10::DeviceGuard on_device(like.device());
  const Subject subject(factory, row.size, like);
  row.value.seconds = time_within_budget(subject.application(method_of(options), false), options.samples);
  row.gradient.seconds = time_within_budget(subject.application(method_of(options), true), options.samples);
}

}  // namespace
}  // namespace operators

OperatorReport analyze_operator(std::string_view name, const OperatorFactory& factory, const OperatorOptions& options) {
  const c10::ScalarType dtype = operators::parse_dtype(options.dtype);
  const Method method = operators::method_of(options);
  const c10::Device timed_device = options.timing ? find_real_device(options.device) : at::kCPU;
  OperatorReport report{std::string(name),
                        options.method,
                        operators::dtype_name(dtype),
                        options.solver,
                        find_gpu(options.gpu).name,
                        options.timing ? describe_device(timed_device) : ""};
  report.torch_version = kTorchVersion;
  const auto assume = [&](const std::string& text) {
    if (std::ranges::count(report.assumptions, text) == 0) report.assumptions.push_back(text);
  };
  const KeepRandomState keep(at::kCPU);
  for (const std::int64_t size : operators::sizes_of(options)) {
    OperatorRow& row = report.rows.emplace_back(OperatorRow{size});
    for (OperatorCost* cost : {&row.value, &row.gradient}) {
      cost->memory_bytes = operators::memory_of(options.gpu, [&](c10::Device device) {
        const operators::Subject subject(factory, size, at::TensorOptions(dtype).device(device));
        const bool has_theta = std::ranges::any_of(subject.matrix->parameters(), &at::Tensor::is_floating_point);
        assume(fmt::format("The vector is all ones. The gradient is that of the output's sum, in {}.",
                           has_theta ? "the operator's parameters" : "the vector, as the operator has no parameter"));
        return subject.application(method, cost == &row.gradient);
      });
      for (const std::string& text : cost->memory_bytes.assumptions) assume(text);
    }
    if (!options.timing) continue;
    with_plain_errors(report.kind, [&] {
      operators::add_times(row, factory, at::TensorOptions(dtype).device(timed_device), options);
    });
  }
  if (options.method == "inv" && !report.rows.back().value.seconds) {
    assume("Without timing there are no values, so a singular operator or a solve that does not converge goes unseen.");
  }
  return report;
}

}  // namespace dryfit
