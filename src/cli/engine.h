#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dryfit/case_comparison.h"
#include "dryfit/cheapest.h"
#include "dryfit/fit.h"
#include "dryfit/operator_report.h"
#include "dryfit/study.h"
#include "dryfit/timeable.h"
#include "measure/launch.h"

// The commands are built without torch, so that those which only read files start at once. The others reach the
// library's torch half through the Engine.
namespace dryfit::cli {

/// Each field is the library's function of that name.
struct Engine {
  Estimate (*estimate)(std::string_view model, const Options&);
  Estimate (*check)(std::string_view model, const Options&);
  CaseComparison (*estimate_cases)(std::string_view model, const std::vector<std::string>& cases, const Options&);
  Fit (*fit)(std::string_view model, const Options&, FitGoal);
  std::vector<Fit> (*fit_on_every_gpu)(const Workload&, const Options&, FitGoal,
                                       const std::function<void(const Fit&)>&);
  Cheapest (*find_cheapest)(std::string_view model, const Options&, const CheapestOptions&);
  std::shared_ptr<const Workload> (*find_workload)(std::string_view model);
  std::vector<std::string> (*workload_names)();
  Study (*measure)(const std::vector<std::string>& models, const Options&, const MeasureOptions&);
  Profile (*time_timeable)(std::string_view name, const ProfileOptions&);
  std::vector<TimedOutcome> (*time_all_timeables)(const ProfileOptions&);
  std::vector<std::string> (*list_timeables)();
  ProfileFrontend& (*profile_frontend)();
  OperatorReport (*analyze_operator)(std::string_view kind, const OperatorOptions&);
  std::optional<Launch> (*join_launch)();
  std::vector<std::string> (Launch::*gather)(const std::string& text) const;
};

/// What the program that the commands run in offers them.
struct Host {
  std::string torch_version;
  const Engine* engine = nullptr;  ///< Null until torch is loaded.
};

Host& host();

/// Where torch is not loaded, this abandons the command, which then starts again with torch. So a command must neither
/// print nor write before its first call.
const Engine& engine();

/// The exit status, or no value if the command needs torch and the host has not loaded it.
std::optional<int> run_command_line(int argc, const char* const* argv);

}  // namespace dryfit::cli
