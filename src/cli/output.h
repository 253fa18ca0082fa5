#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.h"
#include "cli/command.h"
#include "dryfit/report.h"

namespace dryfit::cli {

/// Where a command's result goes.
struct Output {
  bool json = false;
  std::string save;
  bool force = false;
  std::map<Format, std::string> files;  ///< "-" is standard output.

  void declare_json(Parser& parser);
  /// --json, --html, --markdown, --csv and --force.
  void declare_formats(Parser& parser);
  /// --perfetto and --snapshot, for a Recording.
  void declare_traces(Parser& parser);
  void declare_save(Parser& parser, const std::string& what);

  /// Fails before the work if an output cannot be written, or would replace one of `inputs`.
  void check(const std::vector<std::string>& inputs = {}) const;
  /// The format that goes to standard output.
  [[nodiscard]] Format printed_format() const;

  /// Writes the files, and prints the result. `text` is what to print unless another format was asked for.
  void write(const AnyResult& result, const std::string& text) const;
  /// Writes the files alone.
  void write_files(const AnyResult& result) const;
};

/// While one lives, whatever a model or a library prints goes to standard error, so that standard output holds the
/// result and nothing else.
class DivertedStdout {
 public:
  DivertedStdout();
  DivertedStdout(const DivertedStdout&) = delete;
  DivertedStdout& operator=(const DivertedStdout&) = delete;
  ~DivertedStdout();

 private:
  int original_;
};

/// Returns `work()`, which runs with standard output diverted.
template <typename Work>
auto diverted(const Work& work) {
  const DivertedStdout diversion;
  return work();
}

/// Writes to standard output, ending the line. A failed write is an error.
void print(std::string_view text);
/// Writes a line to standard error.
void tell(std::string_view text);

}  // namespace dryfit::cli
