// Joins the commands, which are built without torch, to the functions that need it.

#include "cli/engine.h"

#include "dryfit/check.h"
#include "dryfit/cli.h"
#include "dryfit/estimate.h"
#include "dryfit/registry.h"
#include "dryfit/version.h"

namespace dryfit::cli {

int main(int argc, const char* const* argv) {
  static constexpr Engine kEngine = {.estimate = estimate,
                                     .check = check,
                                     .estimate_cases = estimate_cases,
                                     .fit = fit,
                                     .fit_on_every_gpu = fit_on_every_gpu,
                                     .find_cheapest = find_cheapest,
                                     .find_workload = find_workload,
                                     .workload_names = workload_names,
                                     .measure = measure,
                                     .time_timeable = time_timeable,
                                     .time_all_timeables = time_all_timeables,
                                     .list_timeables = list_timeables,
                                     .profile_frontend = profile_frontend,
                                     .analyze_operator = analyze_operator,
                                     .join_launch = Launch::join,
                                     .gather = &Launch::gather};
  host().torch_version = kTorchVersion;
  host().engine = &kEngine;
  return run_command_line(argc, argv).value();
}

}  // namespace dryfit::cli
