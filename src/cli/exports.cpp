#include "cli/exports.h"

#include <fmt/format.h>

#include <set>

#include "base/files.h"
#include "base/text.h"
#include "cli/output.h"

namespace dryfit::cli {
namespace {

constexpr std::string_view kStandardOutput = "-";

std::filesystem::path place_of(const std::string& file) {
  std::error_code failure;
  const std::filesystem::path place =
      std::filesystem::weakly_canonical(std::filesystem::absolute(file, failure), failure);
  return failure ? std::filesystem::path(file) : place;
}

}  // namespace

void Exports::declare(Parser& parser, bool with_traces) {
  const auto add = [&](const std::string& name, Format format, const std::string& help) {
    parser.output_option(name, "OUT", [this, format](const std::string& file) { files_[format] = file; }, help);
  };
  parser.flag("--json", json_, "Print one JSON object instead of the report");
  add("--html", Format::html, "Write one page that works offline. Here and below, - is standard output");
  add("--markdown", Format::markdown, "Write the report as Markdown");
  add("--csv", Format::csv, "Write the main table, in bytes and seconds");
  if (with_traces) {
    add("--perfetto", Format::perfetto, "Write a Recording as a trace for Perfetto");
    add("--snapshot", Format::snapshot, "Write a Recording as a pickle for PyTorch's memory viewer");
  }
  parser.flag("--force", force_, "Overwrite files that exist");
}

void Exports::check(const std::vector<std::string>& inputs) const {
  std::set<std::filesystem::path> taken;
  for (const std::string& input : inputs) taken.insert(place_of(input));
  bool printing = json_;
  for (const auto& [format, file] : files_) {
    if (file == kStandardOutput) {
      if (format == Format::snapshot) throw UsageError("A snapshot is not text. Give --snapshot a file's name.");
      if (std::exchange(printing, true)) throw UsageError("Only one format can go to standard output. Name a file.");
    } else if (!taken.insert(place_of(file)).second) {
      throw UsageError(
          fmt::format("{} is named twice, so it would be lost. Give each output a name of its own.", file));
    } else {
      check_writable(file, force_);
    }
  }
}

void Exports::write(const AnyResult& result, const std::string& text) const {
  // All are made first, so that a format which this result lacks leaves no file behind.
  std::map<Format, std::string> contents;
  for (const auto& [format, file] : files_) contents[format] = render(result, format);
  std::string printed = json_ ? render(result, Format::json) : text;
  for (const auto& [format, file] : files_) {
    if (file == kStandardOutput) {
      printed = contents[format];
    } else {
      write_file(file, contents[format], force_);
    }
  }
  print(printed);
  for (const auto& [format, file] : files_) {
    if (file != kStandardOutput) tell("Wrote " + printable(file));
  }
}

}  // namespace dryfit::cli
