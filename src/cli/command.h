#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "cli/engine.h"
#include "cli/request.h"

namespace CLI {
class App;
}

namespace dryfit::cli {

/// Declares a command's arguments. It keeps CLI11, which is slow to compile, out of the commands' files.
class Parser {
 public:
  explicit Parser(CLI::App& app) : app_(app) {}

  void argument(const std::string& name, std::string& value, const std::string& help);
  void arguments(const std::string& name, std::vector<std::string>& values, const std::string& help,
                 bool required = true);
  void flag(const std::string& name, bool& value, const std::string& help);
  /// `read` gets the option's text, and throws UsageError if it is wrong.
  void option(const std::string& name, const std::string& placeholder,
              const std::function<void(const std::string&)>& read, const std::string& help);
  void option(const std::string& name, const std::string& placeholder, std::string& value, const std::string& help);
  void option(const std::string& name, const std::string& placeholder, std::optional<std::string>& value,
              const std::string& help);
  void option(const std::string& name, std::int64_t& value, const std::string& help);
  void option(const std::string& name, std::optional<std::int64_t>& value, const std::string& help);
  /// An option that names a file to write.
  void output_option(const std::string& name, const std::string& placeholder,
                     const std::function<void(const std::string&)>& read, const std::string& help);
  /// Every option of the table that this command takes.
  void options(CommandName command, Request& request);
  /// Stops reading options at the first other word, or at "-m", and leaves that and all after it in `words`.
  void rest(const std::string& name, std::vector<std::string>& words, const std::string& help);
  /// The same, but only for the words after "--".
  void after_dashes(const std::string& name, std::vector<std::string>& words, const std::string& help);
  /// Moves the words that `rest` asked for out of `words`, which start with the command's name.
  void take_rest(std::vector<std::string>& words) const;

 private:
  CLI::App& app_;
  std::vector<std::string>* rest_ = nullptr;
  bool needs_dashes_ = false;
};

class Subcommand {
 public:
  virtual ~Subcommand() = default;
  virtual void declare(Parser& parser) = 0;
  /// Returns the exit status. Errors are thrown, and `main` reports them.
  virtual int run() = 0;
};

std::unique_ptr<Subcommand> cache_command();
std::unique_ptr<Subcommand> calibrate_command();
std::unique_ptr<Subcommand> check_command();
std::unique_ptr<Subcommand> compare_command();
std::unique_ptr<Subcommand> estimate_command();
std::unique_ptr<Subcommand> fit_command();
std::unique_ptr<Subcommand> gpus_command();
std::unique_ptr<Subcommand> operator_command();
std::unique_ptr<Subcommand> profile_command();
std::unique_ptr<Subcommand> measure_command();
std::unique_ptr<Subcommand> replay_command();
std::unique_ptr<Subcommand> report_command();
std::unique_ptr<Subcommand> run_command();

inline constexpr auto kModelForms =
    "builtin:NAME, torchvision:NAME, timm:NAME, hf:ID|FOLDER|FILE.json, diffusers:ID|FOLDER or FILE.py:FUNCTION";

}  // namespace dryfit::cli
