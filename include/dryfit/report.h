#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "dryfit/case_comparison.h"
#include "dryfit/cheapest.h"
#include "dryfit/compare.h"
#include "dryfit/fit.h"
#include "dryfit/operator_report.h"
#include "dryfit/profile.h"
#include "dryfit/replay.h"
#include "dryfit/study.h"
#include "dryfit/summary.h"

namespace dryfit {

/// Any result that has a page and tables. Later versions may add alternatives.
using AnyResult = std::variant<Estimate, Comparison, Study, Profile, OperatorReport, Fit, std::vector<Fit>,
                               ReplayResult, CaseComparison, WhatIf, Cheapest>;

/// Reads whatever `--save` wrote. A Recording comes back as its Estimate.
AnyResult load(const std::filesystem::path& path);

/// Refuses any file but a Recording.
Estimate load_estimate(const std::filesystem::path& path);

/// "fits"; "unsure" if it fits but has warnings; "does-not-fit"; or "none" if there was no limit, nothing was put on
/// the GPU, or the run was cut short.
std::string_view verdict_of(const Estimate& estimate);

enum class Format : std::uint8_t {
  text,
  json,
  html,      ///< One page that needs nothing else.
  notebook,  ///< That page in a frame, for a notebook's cell.
  markdown,
  csv,       ///< The main table, in bytes and seconds.
  perfetto,  ///< A trace of predicted times. Only of an Estimate.
  snapshot   ///< A pickle for PyTorch's memory viewer. Only of an Estimate.
};

Format parse_format(std::string_view name);

std::string render(const AnyResult& result, Format format);

/// Writes all of it or nothing. By default the format follows from the name: .txt, .json, .html, .md, .csv,
/// .trace.json or .pickle, each with or without .gz.
void write_report(const AnyResult& result, const std::filesystem::path& path, std::optional<Format> format = {},
                  bool force = false);

/// Names the copy of plotly.js that pages embed. The variable DRYFIT_PLOTLY_JS outranks it.
void set_plotly_js(const std::filesystem::path& file);

}  // namespace dryfit
