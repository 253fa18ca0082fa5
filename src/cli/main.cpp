#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "base/text.h"
#include "cli/command.h"
#include "command/command.h"
#include "dryfit/error.h"
#include "dryfit/report.h"
#include "embedded/version.h"

namespace dryfit::cli {

void Parser::argument(const std::string& name, std::string& value, const std::string& help) {
  app_.add_option(name, value, help)->required()->type_name("");
}

void Parser::arguments(const std::string& name, std::vector<std::string>& values, const std::string& help,
                       bool required) {
  app_.add_option(name, values, help)->required(required)->type_name("");
}

void Parser::flag(const std::string& name, bool& value, const std::string& help) {
  app_.add_flag_callback(name, [&value] { value = true; }, help);
}

void Parser::option(const std::string& name, const std::string& placeholder,
                    const std::function<void(const std::string&)>& read, const std::string& help) {
  app_.add_option_function<std::string>(name, read, help)->type_name(placeholder)->take_last();
}

void Parser::options(CommandName command, Request& request) {
  for (const Option& entry : option_table()) {
    if (!entry.commands.contains(command)) continue;
    const auto read = [&entry, &request](const std::string& text) {
      entry.read(request.values, text);
      request.given.insert(entry.name);
    };
    if (entry.placeholder.empty()) {
      app_.add_flag_callback(entry.flag(), [read] { read(""); }, entry.help);
    } else if (std::holds_alternative<Option::Words Options::*>(entry.field)) {
      app_.add_option(entry.flag(), CLI::callback_t(), entry.help)
          ->type_name(entry.placeholder)
          ->take_all()
          ->each(read);
    } else {
      option(entry.flag(), entry.placeholder, read, entry.help);
    }
  }
  for (const CommandOption& entry : command_option_table()) {
    if (!entry.commands.contains(command) || entry.help.empty()) continue;
    const auto read = [&entry, &request](const std::string& text) { entry.set(request, text); };
    if (entry.placeholder.empty()) {
      app_.add_flag_callback("--" + entry.name, [read] { read(""); }, entry.help);
    } else if (entry.repeats) {
      app_.add_option("--" + entry.name, CLI::callback_t(), entry.help)
          ->type_name(entry.placeholder)
          ->take_all()
          ->each(read);
    } else {
      option("--" + entry.name, entry.placeholder, read, entry.help);
    }
  }
}

void Parser::rest(const std::string& name, std::vector<std::string>& words, const std::string& help) {
  app_.footer(fmt::format("{}: {}.", name, help));
  rest_ = &words;
}

void Parser::after_dashes(const std::string& name, std::vector<std::string>& words, const std::string& help) {
  rest("-- " + name, words, help);
  needs_dashes_ = true;
}

// CLI11 would read a script's --gpu, or a script named like a command, as ours.
void Parser::take_rest(std::vector<std::string>& words) const {
  if (rest_ == nullptr) return;
  auto first = needs_dashes_ ? std::ranges::find(words, "--") : words.begin() + 1;
  while (first != words.end() && first->starts_with('-') && *first != "-m" && *first != "--") {
    const CLI::Option* option = app_.get_option_no_throw(*first++);
    if (option != nullptr && option->get_expected_min() > 0 && first != words.end()) ++first;
  }
  rest_->assign(first != words.end() && *first == "--" ? first + 1 : first, words.end());
  words.erase(first, words.end());
}

namespace {

/// It is no std::exception, so that no handler on the way takes it for a failure.
struct NeedsTorch {};

struct Entry {
  const char* name;
  const char* summary;
  std::unique_ptr<Subcommand> (*make)();
};

constexpr std::array kCommands = {
    Entry{"estimate", "Predict a training step on a named GPU", estimate_command},
    Entry{"run", "Run an unmodified CUDA script on the virtual GPU", run_command},
    Entry{"fit", "Search for the largest batch, ways to make one fit, or the cheapest set-up", fit_command},
    Entry{"check", "Run the same steps on the real GPU and on its virtual twin, and compare", check_command},
    Entry{"calibrate", "Time kernels on the real GPU, and write a GPU file for it", calibrate_command},
    Entry{"profile", "Profile training steps on a schedule", profile_command},
    Entry{"operator", "Size and time a linear operator, with its gradient", operator_command},
    Entry{"measure", "Run real steps, and compare choices of trainable layers", measure_command},
    Entry{"replay", "Replay a real GPU's allocations under chosen allocator settings", replay_command},
    Entry{"report", "Show a saved result, or write it as a page, a table or a trace", report_command},
    Entry{"compare", "Show what changed between two Recordings, and fail if the peak grew", compare_command},
    Entry{"cache", "Show or clear what dryfit keeps of earlier runs", cache_command},
    Entry{"gpus", "List the GPU table", gpus_command},
};

void check_command_name(std::string_view word) {
  std::vector<std::string> names;
  names.reserve(kCommands.size());
  for (const Entry& entry : kCommands) names.emplace_back(entry.name);
  if (word.starts_with('-') || std::ranges::find(names, word) != names.end()) return;
  throw UsageError(
      fmt::format("Unknown command '{}'. {}The commands are {}.", word, did_you_mean(word, names), join(names, ", ")));
}

std::string explain(const CLI::ParseError& error, const CLI::App& app) {
  const CLI::App& command = app.get_subcommands().empty() ? app : *app.get_subcommands().front();
  const std::string help = fmt::format("See 'dryfit {}--help'.", &command == &app ? "" : command.get_name() + " ");
  std::vector<std::string> options;
  for (const CLI::Option* option : command.get_options()) options.push_back(option->get_name());
  for (const std::string& word : command.remaining()) {
    if (!word.starts_with("--")) continue;
    const std::string flag = word.substr(0, word.find('='));
    const auto takes_it = [&](const CLI::App* other) { return other->get_option_no_throw(flag) != nullptr; };
    if (&command != &app && !app.get_subcommands(takes_it).empty())
      return fmt::format("{} has no option {}. {}", command.get_name(), flag, help);
    return fmt::format("Unknown option {}. {}{}", flag, suggest_option(flag, options), help);
  }
  return fmt::format("{}. {}", error.what(), help);
}

int run(int argc, const char* const* argv) {
  CLI::App app("dryfit tells you what a PyTorch training step costs, before you run it.", "dryfit");
  app.set_version_flag("--version", fmt::format("dryfit {} (torch {})", embedded::version, host().torch_version));
  app.require_subcommand(1);
  std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  std::map<std::string, std::unique_ptr<Subcommand>> commands;
  for (const Entry& entry : kCommands) {
    Parser parser(*app.add_subcommand(entry.name, entry.summary));
    (commands[entry.name] = entry.make())->declare(parser);
    if (!words.empty() && words[0] == entry.name) parser.take_rest(words);
  }
  if (argc < 2) {
    std::cerr << app.help();
    return 2;
  }
  check_command_name(argv[1]);
  try {
    app.parse(std::vector(words.rbegin(), words.rend()));
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    throw UsageError(explain(error, app));
  }
  return commands.at(app.get_subcommands().front()->get_name())->run();
}

int report(const std::exception& error, int status) {
  std::cerr << "dryfit: " << printable(first_line(error.what())) << '\n';
  return status;
}

}  // namespace

Host& host() {
  static Host host;
  return host;
}

const Engine& engine() {
  if (host().engine == nullptr) throw NeedsTorch();  // NOLINT(bugprone-std-exception-baseclass)
  return *host().engine;
}

std::optional<int> run_command_line(int argc, const char* const* argv) {
  constexpr int kInterrupted = 130;
  try {
    return run(argc, argv);
  } catch (const NeedsTorch&) {
    return std::nullopt;
  } catch (const UsageError& error) {
    return report(error, 2);
  } catch (const Interrupted& error) {
    return report(error, kInterrupted);
  } catch (const std::exception& error) {
    return report(error, 1);
  }
}

/// How the Python package starts a command before it has imported torch. Returns -1 if the command needs torch.
extern "C" int dryfit_start(int argc, const char* const* argv, const char* python, const char* package,
                            const char* torch_version, const char* plotly_js) {
  command::set_python({python, package, torch_version});
  host().torch_version = torch_version;
  set_plotly_js(plotly_js);
  return run_command_line(argc, argv).value_or(-1);
}

}  // namespace dryfit::cli
