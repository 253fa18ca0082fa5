#include "cli/output.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <iostream>

#include "base/files.h"
#include "base/text.h"
#include "dryfit/error.h"

namespace dryfit::cli {
namespace {

bool write_line(std::ostream& stream, std::string_view text) {
  return !(stream << text << (text.ends_with('\n') ? "" : "\n") << std::flush).fail();
}

}  // namespace

void Output::declare_json(Parser& parser) {
  parser.flag("--json", json, "Print one JSON object instead of the report");
}

void Output::declare_save(Parser& parser, const std::string& what) {
  parser.output_option(
      "--save", "FILE", [this](const std::string& file) { save = file; },
      "Save " + what + "; gzipped if FILE ends in .gz");
  parser.flag("--force", force, "Overwrite files that exist");
}

void Output::check() const {
  if (!save.empty()) check_writable(save, force);
}

DivertedStdout::DivertedStdout() : original_(::fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)) {
  static_cast<void>(std::fflush(stdout));
  ::dup2(STDERR_FILENO, STDOUT_FILENO);
}

DivertedStdout::~DivertedStdout() {
  std::cout.flush();
  static_cast<void>(std::fflush(stdout));
  ::dup2(original_, STDOUT_FILENO);
  ::close(original_);
}

void print(std::string_view text) {
  if (!write_line(std::cout, text)) throw Error("Cannot write to standard output.");
}

void tell(std::string_view text) { write_line(std::cerr, text); }

std::string shell_word(std::string_view word) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=:,./@";
  if (!word.empty() && word.find_first_not_of(kPlain) == std::string_view::npos) return std::string(word);
  return "'" + join(split(printable(word), '\''), "'\\''") + "'";
}

}  // namespace dryfit::cli
