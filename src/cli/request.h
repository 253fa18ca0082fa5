#pragma once

#include <functional>

#include "core/options/option_table.h"
#include "dryfit/cheapest.h"
#include "dryfit/fit.h"
#include "dryfit/run.h"
#include "dryfit/study.h"
#include "dryfit/timeable.h"

// The second half of the option table. core/options has the options of a step, and this has those of the commands
// themselves. A row gives the flag, its line in --help and the Python keyword.
namespace dryfit::cli {

/// All that a command was told, by flags or by keywords.
struct Request : GivenOptions {
  RunOptions run;
  MeasureOptions measure;
  ProfileOptions profile;
  CheapestOptions cheapest;
  std::string vary;
  bool lists_by_cost = false;
  std::string prices_file;

  /// Each of these completes its options from the step's, and refuses those that do not go with them.
  [[nodiscard]] RunOptions run_options() const;
  [[nodiscard]] ProfileOptions profile_options() const;
  [[nodiscard]] CheapestOptions cheapest_options() const;
  [[nodiscard]] FitGoal goal() const;
  /// Where a command takes either a MODEL or a launch line, run's options are only for the launch line.
  void refuse_run_options() const;
};

struct CommandOption {
  using Read = std::function<void(Request& request, const std::string& flag, const std::string& text)>;

  std::string name;
  Read read;                ///< A switch gets an empty text to turn it on, and any other to turn it off.
  std::string placeholder;  ///< For the value, in --help. A switch has none.
  std::string help;         ///< Without any, it is only a keyword.
  std::set<CommandName> commands;
  bool repeats = false;  ///< Each use of the flag counts.

  void set(Request& request, const std::string& text) const {
    read(request, "--" + name, text);
    request.given.insert(name);
  }
};

const std::vector<CommandOption>& command_option_table();

}  // namespace dryfit::cli
