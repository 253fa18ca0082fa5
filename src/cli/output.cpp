#include "cli/output.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <set>
#include <utility>

#include "base/files.h"
#include "base/text.h"
#include "dryfit/error.h"

namespace dryfit::cli {
namespace {

bool write_line(std::ostream& stream, std::string_view text) {
  return !(stream << text << (text.ends_with('\n') ? "" : "\n") << std::flush).fail();
}

constexpr std::string_view kStandardOutput = "-";

std::filesystem::path place_of(const std::string& file) {
  std::error_code failure;
  const std::filesystem::path place =
      std::filesystem::weakly_canonical(std::filesystem::absolute(file, failure), failure);
  return failure ? std::filesystem::path(file) : place;
}

void declare_file(Parser& parser, Output& output, const std::string& name, Format format, const std::string& help) {
  parser.output_option(name, "OUT", [&output, format](const std::string& file) { output.files[format] = file; }, help);
}

}  // namespace

void Output::declare_json(Parser& parser) {
  parser.flag("--json", json, "Print one JSON object instead of the report");
}

void Output::declare_formats(Parser& parser) {
  declare_json(parser);
  declare_file(parser, *this, "--html", Format::html,
               "Write one page that works offline. Here and below, - is standard output");
  declare_file(parser, *this, "--markdown", Format::markdown, "Write the report as Markdown");
  declare_file(parser, *this, "--csv", Format::csv, "Write the main table, in bytes and seconds");
  parser.flag("--force", force, "Overwrite files that exist");
}

void Output::declare_traces(Parser& parser) {
  declare_file(parser, *this, "--perfetto", Format::perfetto, "Write a Recording as a trace for Perfetto");
  declare_file(parser, *this, "--snapshot", Format::snapshot,
               "Write a Recording as a pickle for PyTorch's memory viewer");
}

void Output::declare_save(Parser& parser, const std::string& what) {
  parser.output_option(
      "--save", "FILE", [this](const std::string& file) { save = file; },
      "Save " + what + "; gzipped if FILE ends in .gz");
}

void Output::check(const std::vector<std::string>& inputs) const {
  std::set<std::filesystem::path> taken;
  for (const std::string& input : inputs) taken.insert(place_of(input));
  const auto take = [&](const std::string& file) {
    if (!taken.insert(place_of(file)).second) {
      throw UsageError(
          fmt::format("{} is named twice, so it would be lost. Give each output a name of its own.", file));
    }
    check_writable(file, force);
  };
  if (!save.empty()) take(save);
  bool printing = json;
  for (const auto& [format, file] : files) {
    if (file != kStandardOutput) {
      take(file);
    } else if (format == Format::snapshot) {
      throw UsageError("A snapshot is not text. Give --snapshot a file's name.");
    } else if (std::exchange(printing, true)) {
      throw UsageError("Only one format can go to standard output. Name a file.");
    }
  }
}

Format Output::printed_format() const {
  for (const auto& [format, file] : files) {
    if (file == kStandardOutput) return format;
  }
  return json ? Format::json : Format::text;
}

void Output::write(const AnyResult& result, const std::string& text) const {
  const std::string printed = printed_format() == Format::text ? text : render(result, printed_format());
  write_files(result);
  print(printed);
  for (const auto& [format, file] : files) {
    if (file != kStandardOutput) tell("Wrote " + printable(file));
  }
}

void Output::write_files(const AnyResult& result) const {
  // All are made first, so that a format which this result lacks leaves no file behind.
  std::map<std::string, std::string> contents;
  for (const auto& [format, file] : files) {
    if (file != kStandardOutput) contents[file] = render(result, format);
  }
  for (const auto& [file, content] : contents) write_file(file, content, force);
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

}  // namespace dryfit::cli
