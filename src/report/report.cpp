#include "dryfit/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/files.h"
#include "base/text.h"
#include "core/recording/recording_file.h"
#include "report/document.h"
#include "report/json/saved_result.h"
#include "report/traces/traces.h"

namespace dryfit {
namespace {

const Estimate& recorded(const AnyResult& result, std::string_view what) {
  if (const auto* estimate = std::get_if<Estimate>(&result)) return *estimate;
  throw UsageError(fmt::format("Only a Recording makes {}. Save one with 'dryfit estimate' or 'dryfit run'.", what));
}

Format format_for(const std::filesystem::path& path) {
  constexpr std::array<std::pair<std::string_view, Format>, 8> kEndings = {{{".trace.json", Format::perfetto},
                                                                            {".json", Format::json},
                                                                            {".txt", Format::text},
                                                                            {".html", Format::html},
                                                                            {".md", Format::markdown},
                                                                            {".csv", Format::csv},
                                                                            {".pickle", Format::snapshot},
                                                                            {".pkl", Format::snapshot}}};
  const std::string name = lower_case((path.extension() == ".gz" ? path.stem() : path.filename()).string());
  for (const auto& [ending, format] : kEndings) {
    if (name.ends_with(ending)) return format;
  }
  throw UsageError(
      fmt::format("Cannot tell a format from the name {}. End it in .html, .md, .csv, .json, .txt, .trace.json or "
                  ".pickle, or name the format.",
                  printable(path.string())));
}

}  // namespace

std::string to_text(const Comparison& comparison) { return to_text(document_of(comparison)); }
std::string to_text(const CaseComparison& comparison) { return to_text(document_of(comparison)); }
std::string to_text(const Cheapest& cheapest) { return to_text(document_of(cheapest)); }
std::string to_text(const Fit& fit) { return to_text(document_of(fit)); }
std::string to_text(const std::vector<Fit>& fits) { return to_text(document_of(fits)); }
std::string to_text(const ReplayResult& result) { return to_text(document_of(result)); }
std::string to_text(const Study& study) { return to_text(document_of(study)); }
std::string to_text(const WhatIf& what_if) { return to_text(document_of(what_if)); }
std::string to_text(const OperatorReport& report) { return to_text(document_of(report)); }

AnyResult load(const std::filesystem::path& path) {
  const SavedFile file(path);
  if (file.kind() == "measure") return study_in(file);
  if (file.kind() == "profile") return profile_in(file);
  if (file.kind() == "operator") return operator_report_in(file);
  return summarize(std::make_shared<const Recording>(file.recording()));
}

Estimate load_estimate(const std::filesystem::path& path) {
  return summarize(std::make_shared<const Recording>(Recording::load(path)));
}

Format parse_format(std::string_view name) {
  const std::vector<std::string> names = {"text",     "json", "html",     "notebook",
                                          "markdown", "csv",  "perfetto", "snapshot"};
  const auto found = std::ranges::find(names, lower_case(trim(name)));
  if (found != names.end()) return static_cast<Format>(found - names.begin());
  throw UsageError(fmt::format("Unknown format '{}'. {}The formats are {}.", printable(name), did_you_mean(name, names),
                               join(names, ", ")));
}

std::string render(const AnyResult& result, Format format) {
  const auto document = [&] { return std::visit([](const auto& any) { return document_of(any); }, result); };
  switch (format) {
    case Format::text:
      return std::visit([](const auto& any) { return to_text(any); }, result);
    case Format::json:
      return std::visit([](const auto& any) { return to_json(any); }, result) + "\n";
    case Format::html:
      return to_html(document(), render(result, Format::text));
    case Format::notebook:
      return in_frame(render(result, Format::html));
    case Format::markdown:
      return to_markdown(document());
    case Format::csv:
      return to_csv(document().csv);
    case Format::perfetto:
      return to_perfetto(recorded(result, "a Perfetto trace"));
    case Format::snapshot:
      return to_snapshot(*recorded(result, "a memory snapshot").recording);
  }
  return "";
}

void write_report(const AnyResult& result, const std::filesystem::path& path, std::optional<Format> format,
                  bool force) {
  const Format chosen = format ? *format : format_for(path);
  check_writable(path, force);
  write_file(path, render(result, chosen), force);
}

}  // namespace dryfit
