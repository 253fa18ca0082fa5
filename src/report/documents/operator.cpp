#include <fmt/format.h>
#include <cmath>
#include "dryfit/units.h"
#include "report/document.h"

namespace dryfit {
namespace {

bool varies_widely(const std::optional<OperatorTiming>& timing) { return timing && timing->std > timing->mean / 2; }

Sheet operator_sheet(const OperatorReport& report) {
  Sheet sheet{{{"work", ""},
               {"size", "size", Unit::count},
               {"argument_bytes", "argument", Unit::bytes},
               {"output_bytes", "output", Unit::bytes},
               {"temp_bytes", "temp", Unit::bytes},
               {"peak_bytes", "peak", Unit::bytes},
               {"mean_seconds", "mean time", Unit::seconds},
               {"std_seconds", "", Unit::spread},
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

/// How a figure grows between the two largest sizes that have a steady one, as a power of the size.
template <typename Figure>
Json growth_cell(const OperatorReport& report, OperatorCost OperatorRow::* side, const Figure& figure) {
  std::vector<std::pair<double, double>> points;
  for (const OperatorRow& row : report.rows) {
    if (const double value = figure(row.*side); value > 0) points.emplace_back(static_cast<double>(row.size), value);
  }
  if (points.size() < 2) return nullptr;
  const auto [size, value] = points.back();
  const auto [smaller_size, smaller_value] = points[points.size() - 2];
  return fmt::format("n^{:.1f}", std::log(value / smaller_value) / std::log(size / smaller_size));
}

Sheet scaling_sheet(const OperatorReport& report) {
  Sheet sheet{{{"size", "size", Unit::count}}};
  for (const OperatorRow& row : report.rows) sheet.rows.push_back(Json::array({row.size}));
  sheet.rows.push_back(Json::array({"grows as"}));
  const auto peak = [](const OperatorCost& cost) { return static_cast<double>(cost.memory_bytes.peak); };
  const auto fastest = [](const OperatorCost& cost) {
    return cost.seconds && !varies_widely(cost.seconds) ? cost.seconds->min : 0;
  };
  for (const auto side : {&OperatorRow::value, &OperatorRow::gradient}) {
    sheet.columns.push_back(
        {"peak", side == &OperatorRow::value ? report.method + " peak" : "with gradient", Unit::bytes});
    sheet.columns.push_back({"time", "time (samples)", Unit::seconds});
    for (std::size_t index = 0; index < report.rows.size(); ++index) {
      const auto& [bytes, time] = report.rows[index].*side;
      sheet.rows[index].push_back(bytes.peak);
      sheet.rows[index].push_back(
          time ? Json(fmt::format("{} ± {} ({})", format_seconds(time->mean), format_seconds(time->std), time->count))
               : Json());
    }
    sheet.rows.back().push_back(growth_cell(report, side, peak));
    sheet.rows.back().push_back(growth_cell(report, side, fastest));
  }
  return sheet;
}

std::vector<std::string> operator_verdict(const OperatorReport& report) {
  const OperatorRow& last = report.rows.back();
  const auto need = [](const OperatorMemory& bytes) {
    return fmt::format("{} ({})", format_bytes(bytes.needed), bytes.fits ? "fits" : "does not fit");
  };
  std::vector<std::string> sentences = {fmt::format(
      "On {}, with the CUDA context, cuBLAS's workspace and the allocator's cache, size {} needs {}, and with its "
      "gradient {}.",
      report.gpu, format_count(last.size), need(last.value.memory_bytes), need(last.gradient.memory_bytes))};
  bool noisy = false;
  for (const OperatorRow& row : report.rows) {
    if (!row.not_timed.empty()) {
      sentences.push_back(fmt::format("Size {} is not timed: {}", format_count(row.size), row.not_timed));
    }
    noisy = noisy || varies_widely(row.value.seconds) || varies_widely(row.gradient.seconds);
  }
  if (report.rows.front().value.seconds) sentences.push_back(fmt::format("Times are measured on {}.", report.timed_on));
  if (noisy) sentences.emplace_back("Some times vary by over half their mean. Use a quiet machine, or more --samples.");
  return sentences;
}

}  // namespace

Document document_of(const OperatorReport& report) {
  const bool one_size = report.rows.size() == 1;
  Document document{
      .title = report.kind,
      .subtitle = fmt::format("{}, {}{}{}", report.method,
                              one_size ? fmt::format("size {}, ", format_count(report.rows.front().size)) : "",
                              report.dtype, report.solver == "auto" ? "" : ", by " + report.solver),
      .verdict = operator_verdict(report),
      .csv = operator_sheet(report)};
  const auto against_size = [&](const char* key) {
    return one_size ? Json() : Json{{"kind", "scatter"}, {"log", true}, {"series", "work"}, {"x", "size"}, {"y", key}};
  };
  std::vector<Section>& sections = document.sections;
  if (!one_size) sections.push_back({.title = "Scaling", .sheet = scaling_sheet(report), .brief = {.titled = false}});
  sections.push_back({.id = "sizes",
                      .title = "By size",
                      .sheet = document.csv,
                      .shown = one_size ? Shown::everywhere : Shown::page,
                      .brief = {.titled = false,
                                .columns = {"work", "argument_bytes", "output_bytes", "temp_bytes", "peak_bytes",
                                            "mean_seconds", "std_seconds", "samples"}},
                      .chart = against_size("peak_bytes")});
  if (!one_size && report.rows.front().value.seconds) {
    sections.push_back({.id = "time",
                        .title = "Time by size",
                        .sheet = document.csv,
                        .shown = Shown::page,
                        .chart = against_size("mean_seconds"),
                        .with_table = false});
  }
  sections.push_back(list_section(report.assumptions));
  if (!report.torch_version.empty()) {
    document.footer = fmt::format("Memory is predicted for torch {} on a virtual GPU.", report.torch_version);
  }
  return document;
}

}  // namespace dryfit
