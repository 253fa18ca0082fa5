#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "dryfit/options.h"

// The one description of each field of Options. Flags, Python's keywords, a report's settings and a plan's arguments
// all come from it. The commands' own options are in cli/request.cpp.
namespace dryfit {

enum class CommandName : std::uint8_t { estimate, fit, run, measure, profile, check };

enum class OptionRole : std::uint8_t {
  other,
  setting,   ///< A report lists it among its settings.
  technique  ///< A setting that `Model::apply_technique` carries out. Techniques are applied in the table's order.
};

/// "checkpoint_blocks" for "checkpoint-blocks".
std::string keyword_of(const std::string& name);

struct Option {
  using Shape = std::vector<std::int64_t>;
  using Words = std::vector<std::string>;  ///< Each use of the flag adds to them.
  using Field = std::variant<bool Options::*, std::int64_t Options::*, std::optional<std::int64_t> Options::*,
                             std::string Options::*, std::optional<std::string> Options::*, Shape Options::*,
                             Words Options::*, std::int64_t Job::*>;

  std::string name;  ///< As in the flag, without the two dashes: "checkpoint-blocks".
  Field field;
  std::string placeholder;  ///< For the value, in --help. A switch has none.
  std::string help;
  std::set<CommandName> commands;
  OptionRole role = OptionRole::setting;
  std::optional<std::int64_t> most;  ///< Makes it a count, which must lie between 1 and this.

  [[nodiscard]] std::string flag() const { return "--" + name; }
  [[nodiscard]] std::string keyword() const { return keyword_of(name); }

  /// Calls `use` on this option's field of `options`, which may be const.
  template <typename AnyOptions, typename Use>
  auto visit(AnyOptions& options, const Use& use) const {
    const auto reach = [&](auto pointer) {
      if constexpr (std::is_same_v<decltype(pointer), std::int64_t Job::*>) {
        return use(options.job.*pointer);
      } else {
        return use(options.*pointer);
      }
    };
    return std::visit(reach, field);
  }

  /// Sets the field from what the user typed. A switch is turned on.
  void read(Options& options, std::string_view text) const;
  /// The value as it would be typed: empty for a switch that is on, and no value for one that is off or unset.
  [[nodiscard]] std::optional<std::string> text(const Options& options) const;
  [[nodiscard]] bool is_default(const Options& options) const { return text(options) == text(Options{}); }
};

const std::vector<Option>& option_table();

/// Options, with the names of those that the user gave.
struct GivenOptions {
  Options values;
  std::set<std::string, std::less<>> given;
};

/// Throws UsageError if the options ask for something that the command does not do.
void refuse_other_options(CommandName command, const GivenOptions& options);

/// A report's settings: those that differ from their defaults, and those named in `always`.
std::vector<std::pair<std::string, std::string>> settings_of(const Options& options,
                                                             const std::set<std::string>& always = {});

/// The flags, with their values, that turn `before` into `after`.
std::vector<std::string> changed_arguments(const Options& before, const Options& after);

/// "Did you mean --batch? " for a flag or a keyword that is not among `known`; empty when none is near.
std::string suggest_option(std::string_view typed, const std::vector<std::string>& known);

}  // namespace dryfit
