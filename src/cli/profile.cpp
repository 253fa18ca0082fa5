#include <fmt/format.h>

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/ranks.h"
#include "dryfit/study.h"
#include "dryfit/time_command.h"
#include "dryfit/timeable.h"

namespace dryfit::cli {
namespace {

class ProfileCommand final : public Subcommand {
 public:
  void declare(Parser& parser) override {
    parser.arguments(
        "MODEL_OR_NAME", names_,
        "A MODEL, a registered timeable or FILE.py:CLASS; for --list and --all, a FILE.py that registers some", false);
    parser.after_dashes("COMMAND", command_,
                        "In place of a MODEL, a script or a launch line as for run. It runs for real, and is stopped "
                        "when the schedule ends");
    parser.flag("--no-shapes,--no-record-shapes", no_shapes_, "Record no input shapes, and so no FLOPs");
    parser.flag("--no-memory,--no-profile-memory", no_memory_, "Record no memory");
    parser.option("--group-by", "WHAT", group_by_, "Split each operation by phase, shape, module or stack");
    parser.option("--top", top_, "Rows to show (default 20)");
    parser.flag("--list", list_, "List the registered timeables and the built-in models");
    parser.flag("--all", all_, "Profile every registered timeable or, if there is none, every built-in model");
    parser.options(CommandName::profile, request_);
    output_.declare_formats(parser);
    output_.declare_save(parser, "the profile");
  }

  int run() override {
    if (command_is_a_name()) std::ranges::move(std::exchange(command_, {}), std::back_inserter(names_));
    check();
    options_ = command_.empty() ? request_.profile_options() : request_.profile;
    options_.record_shapes = !no_shapes_;
    options_.profile_memory = !no_memory_;
    options_.with_stack |= group_by_ == "stack";
    options_.with_modules = group_by_ == "module";
    if (!command_.empty()) return profile_script();
    const Ranks ranks(output_, "profile");
    if (ranks.launch() && all_) throw UsageError("Under torchrun, name one MODEL or timeable instead of --all.");
    output_.check();
    if (list_ || all_) load_files();
    if (list_) return list();
    if (all_) return profile_all();
    Profile profile = diverted([&] { return engine().time_timeable(names_.front(), options_); });
    profile.group_by = group_by_;
    if (!output_.save.empty()) profile.save(output_.save, output_.force);
    ranks.print_report(profile, to_text(profile, group_by_, top_),
                       {{profile.name, Samples{profile.step_seconds}.median(), profile.peak_bytes.value_or(0)}});
    return 0;
  }

 private:
  /// "--" may also just end the options, before a MODEL or a timeable.
  [[nodiscard]] bool command_is_a_name() const {
    if (list_ || all_) return true;
    if (command_.size() != 1 || command_[0].ends_with(".py") || command_[0].ends_with(".ipynb")) return false;
    const auto has = [&](const std::vector<std::string>& names) { return std::ranges::count(names, command_[0]) > 0; };
    return command_[0].find(':') != std::string::npos || has(engine().workload_names()) ||
           has(engine().list_timeables());
  }

  int profile_script() {
    if (!names_.empty()) throw UsageError("Give a MODEL or a command after --, not both.");
    const auto is_given = [&](const Option& option) { return request_.given.contains(option.name); };
    if (std::ranges::any_of(option_table(), is_given) || options_.param_scale != 1 ||
        options_.device != ProfileOptions().device) {
      throw UsageError("A command chooses its own model, sizes and device. Drop those options, or move them after --.");
    }
    output_.check();
    const Schedule usual;
    const TimeCommandOptions how{{options_.wait.value_or(usual.wait), options_.warmup.value_or(usual.warmup),
                                  options_.active.value_or(usual.active), options_.repeat.value_or(usual.repeat)},
                                 options_.log_dir,
                                 options_.record_shapes,
                                 options_.profile_memory,
                                 options_.with_stack,
                                 options_.with_modules,
                                 request_.run.network};
    Profile profile = diverted([&] { return time_command(command_, how); });
    profile.group_by = group_by_;
    if (!output_.save.empty()) profile.save(output_.save, output_.force);
    output_.write(profile, to_text(profile, group_by_, top_));
    return 0;
  }

  void check() const {
    validate_grouping(group_by_);
    if (group_by_ == "shape" && no_shapes_) throw UsageError("--group-by shape needs shapes. Drop --no-shapes.");
    if (top_ < 1) throw UsageError(fmt::format("--top must be at least 1, but is {}.", top_));
    if (list_ && all_) throw UsageError("Give --list or --all, not both.");
    if (!list_ && !all_ && command_.empty() && names_.size() != 1) {
      throw UsageError("Name one MODEL or timeable, or give --list, --all or a command after --.");
    }
    if ((list_ || all_) && !output_.save.empty())
      throw UsageError("--save holds one profile. Redirect --json instead.");
    if ((list_ || all_) && !output_.files.empty())
      throw UsageError("--html, --markdown and --csv hold one profile. Name one MODEL or timeable.");
  }

  void load_files() const {
    const DivertedStdout diversion;
    for (const std::string& file : names_) {
      if (!file.ends_with(".py") || !engine().profile_frontend().load) {
        throw UsageError(
            fmt::format("--list and --all take no name, only a FILE.py that registers timeables, but got '{}'.", file));
      }
      engine().profile_frontend().load(file);
    }
    if (!names_.empty() && engine().list_timeables().empty()) {
      throw UsageError(fmt::format("{} registers no timeable. Use @dryfit.register_timeable.", join(names_, ", ")));
    }
  }

  [[nodiscard]] int list() const {
    if (output_.json) {
      print(dump_json(
          {{"schema", kJsonSchema}, {"timeables", engine().list_timeables()}, {"models", engine().workload_names()}}));
      return 0;
    }
    for (const std::string& name : engine().list_timeables()) print(printable(name));
    for (const std::string& name : engine().workload_names()) print("builtin:" + printable(name));
    return 0;
  }

  [[nodiscard]] int profile_all() const {
    const std::vector<TimedOutcome> outcomes = diverted([&] { return engine().time_all_timeables(options_); });
    Json object = {{"schema", kJsonSchema}, {"profiles", Json::array()}, {"failed", Json::array()}};
    for (const auto& [name, profile, error] : outcomes) {
      if (!profile) {
        tell(printable(fmt::format("dryfit: {}: {}", name, error)));
        object["failed"].push_back({{"name", name}, {"error", error}});
      } else if (output_.json) {
        object["profiles"].push_back(Json::parse(to_json(*profile, group_by_)));
      } else {
        print(to_text(*profile, group_by_, top_) + "\n");
      }
    }
    if (output_.json) print(dump_json(object));
    return object["failed"].empty() ? 0 : 1;
  }

  std::vector<std::string> names_;
  std::vector<std::string> command_;
  ProfileOptions options_;
  Request request_;
  bool no_shapes_ = false;
  bool no_memory_ = false;
  bool list_ = false;
  bool all_ = false;
  std::string group_by_ = "name";
  std::int64_t top_ = 20;
  Output output_;
};

}  // namespace

std::unique_ptr<Subcommand> profile_command() { return std::make_unique<ProfileCommand>(); }

}  // namespace dryfit::cli
