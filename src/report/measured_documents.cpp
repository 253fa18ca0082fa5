// The documents of the results that were measured for real.

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "dryfit/units.h"
#include "report/document.h"
#include "report/estimate_wording.h"

namespace dryfit {
namespace {

Section cases_section(const Study& study) {
  Sheet sheet{{{"model", "model"},
               {"case", "case"},
               {"median_seconds", "median time", Unit::seconds},
               {"std_seconds", "deviation", Unit::seconds},
               {"repeats", "runs", Unit::count},
               {"forward_peak_bytes", "forward peak", Unit::bytes},
               {"saved_for_backward_bytes", "saved for backward", Unit::bytes},
               {"peak_bytes", "peak", Unit::bytes},
               {"skipped", "skipped"}}};
  for (const MeasuredCase& row : study.rows) {
    Json cells = Json::array({row.model, row.gradient_case});
    if (row.memory && !row.seconds.samples.empty()) {
      cells = {row.model,
               row.gradient_case,
               row.seconds.median(),
               row.seconds.deviation(),
               row.seconds.samples.size(),
               row.memory->forward_peak_bytes,
               row.memory->saved_for_backward_bytes,
               row.memory->peak_bytes};
    }
    cells[sheet.columns.size() - 1] = json_or_null(row.skipped);
    sheet.rows.push_back(std::move(cells));
  }
  return {.id = "cases",
          .title = "Time against memory, per case",
          .note = "Time is of forward, loss and backward. The bars are one standard deviation.",
          .sheet = std::move(sheet),
          .chart = {{"kind", "scatter"}, {"series", 0}, {"label", 1}, {"x", 5}, {"y", 2}, {"spread", 3}}};
}

Section weight_shares_section(const Study& study) {
  Sheet sheet{{{"model", "model"},
               {"weights", "weights"},
               {"time_share", "of the time", Unit::share},
               {"time_uncertainty", "give or take", Unit::share},
               {"memory_share", "of the memory, lean", Unit::share},
               {"stock_memory_share", "of the memory, stock", Unit::share},
               {"skipped", "skipped"}}};
  const auto share = [](const std::optional<WeightShare>& of) { return of ? Json(of->share) : Json(); };
  for (const WhatIf& what_if : study.what_if) {
    sheet.rows.push_back({what_if.model, what_if.weights, share(what_if.time),
                          what_if.time ? json_or_null(what_if.time->uncertainty) : Json(), share(what_if.memory),
                          share(what_if.stock_memory), json_or_null(what_if.skipped)});
  }
  return {.id = "what-if", .title = "What the weight gradients cost", .sheet = std::move(sheet)};
}

Section profiled_section(const Profile& profile, const std::string& noun, std::string_view group_by,
                         std::string ProfiledOperation::* name) {
  std::map<std::string, double> seconds;
  for (const ProfiledOperation& row : profile.operations(group_by)) {
    if (!(row.*name).empty()) seconds[row.*name] += profile.cost(row);
  }
  Sheet sheet{{{noun, noun}, {"seconds", "time", Unit::seconds}}};
  for (const auto& [key, value] : seconds) sheet.rows.push_back({key, value});
  std::ranges::stable_sort(sheet.rows, std::greater(), [](const Json& row) { return row[1].get<double>(); });
  return {.id = noun + "-time",
          .title = "Time by " + noun,
          .note = "Added up over all that was recorded.",
          .sheet = std::move(sheet),
          .chart = bar_chart(1),
          .with_table = false,
          .half_width = profile.with_modules};
}

Section operations_section(const Profile& profile) {
  Sheet sheet{{{"operation", "operation"},
               {"calls", "calls", Unit::count},
               {"self_seconds", "self time", Unit::seconds},
               {"total_seconds", "total time", Unit::seconds},
               {"device_seconds", "GPU time", Unit::seconds},
               {"allocated_bytes", "allocated", Unit::bytes},
               {"flops", "work", Unit::flops}}};
  for (const ProfiledOperation& row : profile.operations()) {
    sheet.rows.push_back({row.name, row.calls, row.self_seconds, row.total_seconds,
                          profile.on_gpu ? Json(row.device_seconds) : Json(),
                          profile.peak_bytes ? Json(row.allocated_bytes) : Json(), json_count(row.flops)});
  }
  return {.id = "operations", .title = "Operations", .sheet = std::move(sheet)};
}

Sheet operator_sheet(const OperatorReport& report) {
  Sheet sheet{{{"work", "work"},
               {"size", "size", Unit::count},
               {"argument_bytes", "argument", Unit::bytes},
               {"output_bytes", "output", Unit::bytes},
               {"temp_bytes", "temp", Unit::bytes},
               {"peak_bytes", "peak", Unit::bytes},
               {"mean_seconds", "mean time", Unit::seconds},
               {"std_seconds", "deviation", Unit::seconds},
               {"samples", "samples", Unit::count},
               {"fits", "fits"}}};
  for (const OperatorRow& row : report.rows) {
    for (const OperatorCost* cost : {&row.value, &row.gradient}) {
      const OperatorMemory& bytes = cost->memory_bytes;
      const auto& time = cost->seconds;
      sheet.rows.push_back({report.method + (cost == &row.value ? "" : " and gradient"), row.size, bytes.argument,
                            bytes.output, bytes.temp, bytes.peak, time ? Json(time->mean) : Json(),
                            time ? Json(time->std) : Json(), time ? Json(time->count) : Json(),
                            bytes.fits ? "yes" : "no"});
    }
  }
  return sheet;
}

}  // namespace

Document document_of(const Study& study) {
  return {.title = "Gradient cases, measured",
          .subtitle = settings_text(study.settings),
          .verdict = study.warnings(),
          .sections = {cases_section(study), weight_shares_section(study)},
          .notes = study.assumptions,
          .footer = fmt::format("Measured with {}.", settings_text(study.machine))};
}

Document document_of(const Profile& profile) {
  Document document{
      .title = profile.name + ", profiled",
      .subtitle = fmt::format("{} of {} steps recorded", profile.step_seconds.size(), profile.total_steps),
      .sections = {profiled_section(profile, "operation", "name", &ProfiledOperation::name)},
      .main_section = "operations",
      .notes = profile.assumptions,
      .footer = fmt::format("Measured on {}.", profile.machine)};
  if (const Samples steps{profile.step_seconds}; !steps.samples.empty()) {
    const PhaseSeconds phases = profile.phase_seconds();
    document.figures = {{"Median step", format_seconds(steps.median()),
                         steps.samples.size() > 1 ? "deviation " + format_seconds(steps.deviation()) : "of one step"},
                        {"Forward", format_seconds(phases.forward), "of the mean step"},
                        {"Backward", format_seconds(phases.backward), "of the mean step"},
                        {"Optimizer", format_seconds(phases.optimizer), "of the mean step"}};
  }
  if (profile.peak_bytes) document.figures.push_back({"Peak memory", format_bytes(*profile.peak_bytes)});
  if (profile.with_modules) {
    document.sections.push_back(profiled_section(profile, "module", "module", &ProfiledOperation::module));
  }
  document.sections.push_back(operations_section(profile));
  return document;
}

Document document_of(const OperatorReport& report) {
  Document document{.title = fmt::format("{}: {}", report.kind, report.method),
                    .subtitle = fmt::format("{}, solver {}", report.dtype, report.solver),
                    .sections = {{.id = "sizes", .title = "By size", .sheet = operator_sheet(report)}},
                    .main_section = "sizes",
                    .notes = report.assumptions,
                    .footer = fmt::format("Memory is predicted for {}.", report.gpu)};
  const auto against_size = [](int column) {
    return Json{{"kind", "scatter"}, {"log", true}, {"series", 0}, {"x", 1}, {"y", column}};
  };
  if (report.rows.size() > 1) document.sections[0].chart = against_size(5);
  if (report.rows.size() > 1 && report.rows.front().value.seconds) {
    document.sections.push_back({.id = "time",
                                 .title = "Time by size",
                                 .sheet = operator_sheet(report),
                                 .chart = against_size(6),
                                 .with_table = false});
  }
  if (!report.timed_on.empty()) document.footer += fmt::format(" Times are measured on {}.", report.timed_on);
  for (const OperatorRow& row : report.rows) {
    if (row.not_timed.empty()) continue;
    document.notes.push_back(fmt::format("Size {} is not timed: {}", format_count(row.size), row.not_timed));
  }
  return document;
}

}  // namespace dryfit
