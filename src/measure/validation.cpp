#include "measure/validation.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "core/options/option_table.h"
#include "dryfit/gradient_case.h"
#include "dryfit/lean.h"
#include "dryfit/units.h"

namespace dryfit {
namespace {

void check_step_count(std::string_view option, std::int64_t count) {
  constexpr std::int64_t kMost = 1'000'000;
  if (count < 1 || count > kMost) {
    throw UsageError(fmt::format("--{} must be between 1 and {}, but is {}.", option, format_count(kMost), count));
  }
}

}  // namespace

void validate_measurement(const Options& options, const MeasureOptions& how) {
  validate_cases(options, how.cases);
  Options without_optimizer = options;
  without_optimizer.optimizer = Options{}.optimizer;  // The library ignores it, so one Options serves estimate too.
  refuse_other_options(CommandName::measure, {without_optimizer});
  if (Lean::is_active()) throw UsageError("Inside a lean block no stock step can be measured. Use the option lean.");
  check_step_count("repeats", how.repeats);
  check_step_count("warmup", how.warmup);
  if (!how.weights.empty() && how.weights != "conv" && how.weights != "linear" && how.weights != "both") {
    throw UsageError(fmt::format("Unknown --weights '{}'. Choose conv, linear or both.", printable(how.weights)));
  }
  const auto is_fraction = [](double factor) { return factor >= 0 && factor <= 1; };
  if (how.factors.empty() || !std::ranges::all_of(how.factors, is_fraction)) {
    throw UsageError("--factors are fractions of the present cost, from 0 to 1. Give some such as 0.5,0.1.");
  }
  if (how.what_if && (options.lora || !options.freeze.empty())) {
    throw UsageError("--what-if compares steps that train all parameters. Drop it, or --lora and --freeze.");
  }
}

}  // namespace dryfit
