#include "base/files.h"
#include "report/json/saved_result.h"

namespace dryfit {

DRYFIT_JSON_FIELDS(OperatorMemory, argument, output, temp, peak, workspace, needed)
DRYFIT_JSON_FIELDS(OperatorTiming, mean, std, min, count)

namespace {

Json cost_json(const OperatorCost& cost) {
  return {
      {"memory_bytes", cost.memory_bytes}, {"fits", cost.memory_bytes.fits}, {"seconds", json_or_null(cost.seconds)}};
}

OperatorCost cost_from_json(const Json& object) {
  OperatorCost cost{object.at("memory_bytes").get<OperatorMemory>(), optional_at<OperatorTiming>(object, "seconds")};
  cost.memory_bytes.fits = object.at("fits");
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

std::string to_json(const OperatorReport& report) {
  Json object = {
      {"format", "dryfit-operator"}, {"version", 1},          {"schema", kJsonSchema},   {"kind", report.kind},
      {"method", report.method},     {"dtype", report.dtype}, {"solver", report.solver}, {"gpu", report.gpu},
      {"timed_on", report.timed_on}};
  object.update(operator_row_json(report.rows.back()));
  Json& rows = object["rows"] = Json::array();
  for (const OperatorRow& row : report.rows) rows.push_back(operator_row_json(row));
  object["assumptions"] = report.assumptions;
  if (!report.torch_version.empty()) object["versions"]["torch"] = report.torch_version;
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
      report.rows.push_back({row.at("size"), cost_from_json(row), cost_from_json(row.at("gradient")),
                             optional_at<std::string>(row, "not_timed").value_or("")});
    }
    object.at("assumptions").get_to(report.assumptions);
    report.torch_version = object.value("versions", Json::object()).value("torch", "");
    return report;
  });
}

}  // namespace dryfit
