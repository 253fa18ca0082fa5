// A Study as JSON, which is also its file.

#include "dryfit/study.h"
#include "base/files.h"
#include "report/json/saved_result.h"

namespace dryfit {

namespace {

constexpr std::string_view kStudyFormat = "dryfit-measure";

Json measured_json(const Study& study, const MeasuredCase& row) {
  Json object = {{"model", row.model}, {"case", row.gradient_case}, {"seconds", nullptr}};
  if (!row.skipped) {
    object["seconds"] = {{"min", row.seconds.min()},
                         {"median", row.seconds.median()},
                         {"std", row.seconds.deviation()},
                         {"outliers", row.seconds.outliers()},
                         {"samples", row.seconds.samples}};
  }
  const Json memory = row.memory.value_or(MeasuredMemory());
  for (const auto& [name, bytes] : memory.items()) object[name] = row.memory ? bytes : Json();
  const auto ratios = study.ratios_to_all(row);
  object["ratio_to_all"] = ratios ? Json{{"time", ratios->first}, {"forward_peak", ratios->second}} : Json();
  object["trainable_parameters"] = row.skipped ? Json() : Json(row.trainable_parameters);
  return merged({object, row});
}

Json share_json(const WeightShare& share, const char* unit) {
  return {{"share", share.share},
          {"uncertainty", json_or_null(share.uncertainty)},
          {unit,
           {{"all", json_count(share.all)},
            {"with_input", json_count(share.with_input)},
            {"without_weights", json_count(share.without_weights)}}},
          {"savings", share.savings}};
}

Json what_if_json(const WhatIf& what_if) {
  Json object = what_if;
  for (const auto& [name, unit, field] : kShareFields) {
    const auto& share = what_if.*field;
    object[name] = share ? share_json(*share, unit) : Json();
  }
  if (what_if.case_cost)
    object.update({{"case", what_if.gradient_case}, {"case_cost", json_count(*what_if.case_cost)}});
  return object;
}

Study::Facts read_facts(const Json& object) {
  Study::Facts facts;
  for (const auto& [name, value] : object.items()) {
    facts.emplace_back(name, value.is_boolean() ? "" : value.get<std::string>());
  }
  return facts;
}

MeasuredCase read_measured(const Json& object) {
  MeasuredCase row = {.gradient_case = object.at("case"), .resumed = object.value("resumed", false)};
  DRYFIT_JSON_READ(object, row, model, unused, skipped, failed);
  if (row.skipped) return row;
  object.at("seconds").at("samples").get_to(row.seconds.samples);
  if (row.seconds.samples.empty()) throw Json::other_error::create(0, "a row has no samples", nullptr);
  row.trainable_parameters = object.at("trainable_parameters");
  row.memory = object.get<MeasuredMemory>();
  return row;
}

WhatIf read_what_if(const Json& object) {
  WhatIf what_if = {.tied = object.value("tied", std::vector<std::string>())};
  DRYFIT_JSON_READ(object, what_if, model, weights, rounds, skipped);
  for (const auto& [name, unit, field] : kShareFields) {
    const Json& saved = object.at(name);
    if (saved.is_null()) continue;
    WeightShare& share = (what_if.*field).emplace();
    DRYFIT_JSON_READ(saved, share, share, uncertainty);
    DRYFIT_JSON_READ(saved.at(unit), share, all, with_input, without_weights);
    for (const Json& saving : saved.at("savings")) {
      const double cost = saving.at("cost");
      share.savings.push_back({saving.at("factor"), cost, 1 / cost});
    }
  }
  if (what_if.time && what_if.memory && what_if.time->savings.size() != what_if.memory->savings.size()) {
    throw Json::other_error::create(0, "a what-if's lists of savings differ in length", nullptr);
  }
  return what_if;
}

Study read_study(const Json& object) {
  Study study = {.machine = read_facts(object.at("machine")),
                 .settings = read_facts(object.at("settings")),
                 .models = read_facts(object.value("models", Json::object())),
                 .assumptions = object.at("assumptions")};
  for (const Json& row : object.at("rows")) study.rows.push_back(read_measured(row));
  for (const Json& what_if : object.at("what_if")) study.what_if.push_back(read_what_if(what_if));
  return study;
}

}  // namespace

std::string to_json(const Study& study) {
  Json rows = Json::array();
  for (const MeasuredCase& row : study.rows) rows.push_back(measured_json(study, row));
  Json what_ifs = Json::array();
  for (const WhatIf& what_if : study.what_if) what_ifs.push_back(what_if_json(what_if));
  return dump_json({{"format", kStudyFormat},
                    {"version", Study::kFormatVersion},
                    {"schema", kJsonSchema},
                    {"machine", settings_json(study.machine)},
                    {"settings", settings_json(study.settings)},
                    {"models", settings_json(study.models)},
                    {"rows", rows},
                    {"what_if", what_ifs},
                    {"warnings", study.warnings()},
                    {"assumptions", study.assumptions}});
}

std::string to_json(const WhatIf& what_if) {
  return dump_json(merged({{{"schema", kJsonSchema}}, what_if_json(what_if)}));
}

void Study::save(const std::filesystem::path& path, bool force) const {
  write_file(path, to_json(*this) + "\n", force);
}

Study study_in(const SavedFile& file) { return load_saved(file, "measure", Study::kFormatVersion, read_study); }
Study Study::load(const std::filesystem::path& path) { return study_in(SavedFile(path)); }

}  // namespace dryfit
