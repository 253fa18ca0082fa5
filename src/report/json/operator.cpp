#include "base/files.h"
#include "report/json/saved_result.h"

namespace dryfit {

namespace {

Json cost_json(const OperatorCost& cost) {
  return {
      {"memory_bytes", cost.memory_bytes}, {"fits", cost.memory_bytes.fits}, {"seconds", json_or_null(cost.seconds)}};
}

OperatorCost cost_from_json(const Json& object) {
  OperatorCost cost{};
  DRYFIT_JSON_READ(object, cost, memory_bytes, seconds);
  cost.memory_bytes.fits = object.at("fits");
  return cost;
}

Json operator_row_json(const OperatorRow& row) {
  return merged({{{"size", row.size}},
                 cost_json(row.value),
                 {{"gradient", cost_json(row.gradient)}, {"not_timed", text_or_null(row.not_timed)}}});
}

}  // namespace

std::string to_json(const OperatorReport& report) {
  Json object = merged({{{"format", "dryfit-operator"}, {"version", 1}, {"schema", kJsonSchema}},
                        report,
                        operator_row_json(report.rows.back())});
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
    auto report = object.get<OperatorReport>();
    DRYFIT_JSON_READ(object, report, assumptions);
    static_cast<void>(object.at("rows").at(0));  // Every report has one.
    for (const Json& row : object.at("rows")) {
      report.rows.push_back({row.at("size"), cost_from_json(row), cost_from_json(row.at("gradient"))});
      DRYFIT_JSON_READ(row, report.rows.back(), not_timed);
    }
    report.torch_version = object.value("versions", Json::object()).value("torch", "");
    return report;
  });
}

}  // namespace dryfit
