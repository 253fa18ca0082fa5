// Options from and to text, by the table.

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/numbers.h"
#include "base/text.h"
#include "core/options/option_table.h"
#include "dryfit/units.h"

namespace dryfit {

std::string keyword_of(const std::string& name) { return join(split(name, '-'), "_"); }

void Option::read(Options& options, std::string_view text) const {
  if (name == "rank") {
    const bool is_all = lower_case(text) == "all";
    options.job.ranks = is_all ? Ranks::all : Ranks::chosen;
    if (is_all) text = "0";
  }
  visit(options, [&]<typename Value>(Value& value) {
    if constexpr (std::is_same_v<Value, bool>) {
      value = true;
    } else if constexpr (std::is_same_v<Value, Shape>) {
      value = parse_shape(text);
    } else if constexpr (std::is_same_v<Value, Words>) {
      std::ranges::copy(split(text, ','), std::back_inserter(value));
    } else if constexpr (std::is_constructible_v<Value, std::string>) {
      value = std::string(text);
    } else {
      value = parse_integer(flag(), text);
    }
  });
}

std::optional<std::string> Option::text(const Options& options) const {
  return visit(options, []<typename Value>(const Value& value) -> std::optional<std::string> {
    if constexpr (std::is_same_v<Value, std::int64_t>) {
      return std::to_string(value);
    } else {
      if (value == Value{}) return std::nullopt;
      if constexpr (std::is_same_v<Value, bool>) {
        return "";
      } else if constexpr (std::is_same_v<Value, Shape>) {
        return format_shape(value);
      } else if constexpr (std::is_same_v<Value, Words>) {
        return join(value, ",");
      } else if constexpr (std::is_constructible_v<Value, std::string>) {
        return value;
      } else {
        return std::to_string(*value);
      }
    }
  });
}

void refuse_other_options(CommandName command, const GivenOptions& options) {
  constexpr std::array kNames = {"estimate", "fit", "run", "measure", "profile"};
  for (const Option& option : option_table()) {
    if (option.commands.contains(command)) continue;
    // Default values, and a job of one GPU, are let through. A name that was given is refused even if it is the
    // default.
    const bool is_one_gpu = options.values.job.world_size == 1 && option.name != "devices";
    if (std::holds_alternative<std::int64_t Job::*>(option.field) && is_one_gpu) continue;
    const bool is_named = options.given.contains(option.name) && option.text(options.values) &&
                          std::holds_alternative<std::string Options::*>(option.field);
    if (option.is_default(options.values) && !is_named) continue;
    throw UsageError(fmt::format("{} does not apply to {}. Drop it, or use {}.", option.keyword(),
                                 kNames.at(static_cast<std::size_t>(command)),
                                 kNames.at(static_cast<std::size_t>(*option.commands.begin()))));
  }
}

std::vector<std::pair<std::string, std::string>> settings_of(const Options& options,
                                                             const std::set<std::string>& always) {
  std::vector<std::pair<std::string, std::string>> settings;
  for (const Option& option : option_table()) {
    if (option.role != OptionRole::other && (!option.is_default(options) || always.contains(option.name)))
      settings.emplace_back(option.name, option.text(options).value_or(""));
  }
  return settings;
}

std::vector<std::string> changed_arguments(const Options& before, const Options& after) {
  std::vector<std::string> words;
  for (const Option& option : option_table()) {
    const std::optional<std::string> text = option.text(after);
    if (!text || text == option.text(before)) continue;
    words.push_back(option.flag());
    if (!option.placeholder.empty()) words.push_back(*text);
  }
  return words;
}

std::string suggest_option(std::string_view typed, const std::vector<std::string>& known) {
  const auto letters = [](std::string_view name) {
    std::string plain = lower_case(name);
    std::erase_if(plain, [](char letter) { return letter == '-' || letter == '_'; });
    return plain;
  };
  // Other tools' names are often ours with more words, as in --batch-size and --max-seq-len.
  constexpr std::size_t kTellingLetters = 8;  // So that --gradient-accumulation-steps finds --accumulate.
  const std::string wanted = letters(typed);
  std::vector<std::string> within;
  for (const std::string& name : known) {
    if (letters(name) == wanted) return fmt::format("Did you mean {}? ", name);
    const std::string start = letters(name).substr(0, kTellingLetters);
    if (start.size() > 2 && wanted.find(start) != std::string::npos) within.push_back(name);
  }
  return within.empty() ? did_you_mean(typed, known) : fmt::format("Did you mean {}? ", join(within, " or "));
}

}  // namespace dryfit
