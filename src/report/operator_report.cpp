#include "dryfit/operator_report.h"

#include <fmt/format.h>

#include <cmath>

#include "base/files.h"
#include "base/json.h"
#include "base/text.h"
#include "dryfit/units.h"
#include "report/saved_result.h"
#include "report/table.h"

namespace dryfit {
namespace {

std::string timing_text(const std::optional<OperatorTiming>& timing) {
  if (!timing) return "";
  return fmt::format("{} +- {} ({})", format_seconds(timing->mean), format_seconds(timing->std), timing->count);
}

bool varies_widely(const std::optional<OperatorTiming>& timing) { return timing && timing->std > timing->mean / 2; }

std::string one_size_table(const OperatorReport& report) {
  const OperatorRow& row = report.rows.front();
  Table table("lrrrrr");
  table.add({"", "argument", "output", "temp", "peak", row.value.seconds ? "mean +- deviation (samples)" : ""});
  for (const OperatorCost* cost : {&row.value, &row.gradient}) {
    const OperatorMemory& bytes = cost->memory_bytes;
    table.add({report.method + (cost == &row.value ? "" : " and gradient"), format_bytes(bytes.argument),
               format_bytes(bytes.output), format_bytes(bytes.temp), format_bytes(bytes.peak),
               timing_text(cost->seconds)});
  }
  return table.text("  ");
}

/// How a figure grows between the two largest sizes that have a steady one, as a power of the size.
template <typename Figure>
std::string growth_text(const OperatorReport& report, OperatorCost OperatorRow::* side, const Figure& figure) {
  std::vector<std::pair<double, double>> points;
  for (const OperatorRow& row : report.rows) {
    if (const double value = figure(row.*side); value > 0) points.emplace_back(static_cast<double>(row.size), value);
  }
  if (points.size() < 2) return "";
  const auto [size, value] = points.back();
  const auto [smaller_size, smaller_value] = points[points.size() - 2];
  return fmt::format("n^{:.1f}", std::log(value / smaller_value) / std::log(size / smaller_size));
}

std::string scaling_table(const OperatorReport& report) {
  const bool timed = report.rows.front().value.seconds.has_value();
  const std::string time = timed ? "time (samples)" : "";
  Table table("rrrrr");
  table.add({"size", report.method + " peak", time, "with gradient", time});
  for (const OperatorRow& row : report.rows) {
    table.add({format_count(row.size), format_bytes(row.value.memory_bytes.peak), timing_text(row.value.seconds),
               format_bytes(row.gradient.memory_bytes.peak), timing_text(row.gradient.seconds)});
  }
  const auto peak = [](const OperatorCost& cost) { return static_cast<double>(cost.memory_bytes.peak); };
  const auto fastest = [](const OperatorCost& cost) {
    return cost.seconds && !varies_widely(cost.seconds) ? cost.seconds->min : 0;
  };
  table.add({"grows as", growth_text(report, &OperatorRow::value, peak),
             growth_text(report, &OperatorRow::value, fastest), growth_text(report, &OperatorRow::gradient, peak),
             growth_text(report, &OperatorRow::gradient, fastest)});
  return table.text("  ");
}

std::string fit_text(const OperatorReport& report) {
  const OperatorRow& row = report.rows.back();
  const auto verdict = [](const OperatorMemory& bytes) {
    return fmt::format("{} ({})", format_bytes(bytes.needed), bytes.fits ? "fits" : "does not fit");
  };
  return fmt::format(
      "On {}, with the CUDA context, cuBLAS's workspace and the allocator's cache, size {} needs {}, and with its "
      "gradient {}.",
      report.gpu, format_count(row.size), verdict(row.value.memory_bytes), verdict(row.gradient.memory_bytes));
}

std::string timing_notes(const OperatorReport& report) {
  std::string text;
  bool noisy = false;
  for (const OperatorRow& row : report.rows) {
    if (!row.not_timed.empty())
      text += wrap("", fmt::format("Size {} is not timed: {}", format_count(row.size), row.not_timed));
    for (const auto& timing : {row.value.seconds, row.gradient.seconds}) noisy |= varies_widely(timing);
  }
  if (report.rows.front().value.seconds) text += wrap("", fmt::format("Times are measured on {}.", report.timed_on));
  if (noisy) text += wrap("", "Some times vary by over half their mean. Use a quiet machine, or more --samples.");
  return text;
}

Json cost_json(const OperatorCost& cost) {
  const OperatorMemory& bytes = cost.memory_bytes;
  const auto& timing = cost.seconds;
  return {{"memory_bytes",
           {{"argument", bytes.argument},
            {"output", bytes.output},
            {"temp", bytes.temp},
            {"peak", bytes.peak},
            {"workspace", bytes.workspace},
            {"needed", bytes.needed}}},
          {"fits", bytes.fits},
          {"seconds",
           timing ? Json{{"mean", timing->mean}, {"std", timing->std}, {"min", timing->min}, {"count", timing->count}}
                  : Json()}};
}

OperatorCost cost_from_json(const Json& object) {
  const Json& bytes = object.at("memory_bytes");
  OperatorCost cost{{bytes.at("argument"), bytes.at("output"), bytes.at("temp"), bytes.at("peak"),
                     bytes.at("workspace"), bytes.at("needed"), object.at("fits")}};
  if (const Json& timing = object.at("seconds"); !timing.is_null()) {
    cost.seconds = OperatorTiming{timing.at("mean"), timing.at("std"), timing.at("min"), timing.at("count")};
  }
  return cost;
}

Json operator_row_json(const OperatorRow& row) {
  Json object = {{"size", row.size}};
  object.update(cost_json(row.value));
  object["gradient"] = cost_json(row.gradient);
  object["not_timed"] = row.not_timed.empty() ? Json() : Json(row.not_timed);
  return object;
}

}  // namespace

std::string to_text(const OperatorReport& report) {
  const bool one_size = report.rows.size() == 1;
  return fmt::format("{}: {}, {}{}{}\n\n", printable(report.kind), printable(report.method),
                     one_size ? fmt::format("size {}, ", format_count(report.rows.front().size)) : "",
                     printable(report.dtype), report.solver == "auto" ? "" : ", by " + printable(report.solver)) +
         (one_size ? one_size_table(report) : scaling_table(report)) + "\n" + wrap("", fit_text(report)) +
         timing_notes(report) + assumptions_text(report.assumptions);
}

std::string to_json(const OperatorReport& report) {
  Json object = {
      {"format", "dryfit-operator"}, {"version", 1},          {"schema", kJsonSchema},   {"kind", report.kind},
      {"method", report.method},     {"dtype", report.dtype}, {"solver", report.solver}, {"gpu", report.gpu},
      {"timed_on", report.timed_on}};
  object.update(operator_row_json(report.rows.back()));
  Json& rows = object["rows"] = Json::array();
  for (const OperatorRow& row : report.rows) rows.push_back(operator_row_json(row));
  object["assumptions"] = report.assumptions;
  return dump_json(object);
}

void OperatorReport::save(const std::filesystem::path& path, bool force) const {
  write_file(path, to_json(*this) + "\n", force);
}

OperatorReport OperatorReport::load(const std::filesystem::path& path) { return operator_report_in(SavedFile(path)); }

OperatorReport operator_report_in(const SavedFile& file) {
  return load_saved(file, "operator", 1, [](const Json& object) {
    OperatorReport report{object.at("kind"),   object.at("method"), object.at("dtype"),
                          object.at("solver"), object.at("gpu"),    object.at("timed_on")};
    static_cast<void>(object.at("rows").at(0));  // Every report has one.
    for (const Json& row : object.at("rows")) {
      const Json& reason = row.at("not_timed");
      report.rows.push_back({row.at("size"), cost_from_json(row), cost_from_json(row.at("gradient")),
                             reason.is_null() ? "" : reason.get<std::string>()});
    }
    object.at("assumptions").get_to(report.assumptions);
    return report;
  });
}

}  // namespace dryfit
