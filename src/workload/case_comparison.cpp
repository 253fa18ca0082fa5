#include "dryfit/case_comparison.h"

#include "dryfit/estimate.h"
#include "dryfit/gradient_case.h"
#include "dryfit/registry.h"
#include "dryfit/workload.h"

namespace dryfit {

CaseComparison estimate_cases(const Workload& workload, const std::vector<std::string>& cases, const Options& options) {
  validate_cases(options, cases);
  CaseComparison comparison = {.model = workload.name()};
  for (const std::string& name : cases) {
    Options with_case = options;
    with_case.gradient_case = name;
    try {
      comparison.rows.push_back({.gradient_case = name, .estimate = estimate(workload, with_case)});
    } catch (const SkippedCase& skipped) {
      comparison.rows.push_back({.gradient_case = name, .skipped = skipped.what()});
    }
  }
  return comparison;
}

CaseComparison estimate_cases(std::string_view model, const std::vector<std::string>& cases, const Options& options) {
  validate_cases(options, cases);
  find_gpu(options.gpu);
  return estimate_cases(*find_workload(model), cases, options);
}

}  // namespace dryfit
