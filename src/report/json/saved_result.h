#pragma once

#include <fmt/format.h>

#include <array>

#include "base/text.h"
#include "core/recording/recording_file.h"
#include "dryfit/error.h"
#include "dryfit/operator_report.h"
#include "dryfit/profile.h"
#include "dryfit/study.h"
#include "report/json/fields.h"

namespace dryfit {

/// A what-if's three shares, by their names in JSON and CSV.
struct ShareField {
  const char* name;
  const char* unit;
  std::optional<WeightShare> WhatIf::* field;
};
inline constexpr std::array<ShareField, 3> kShareFields = {{{"time", "seconds", &WhatIf::time},
                                                            {"memory", "bytes", &WhatIf::memory},
                                                            {"stock_memory", "bytes", &WhatIf::stock_memory}}};

Study study_in(const SavedFile& file);
Profile profile_in(const SavedFile& file);
OperatorReport operator_report_in(const SavedFile& file);

/// Reads a "dryfit-KIND" file with `convert`, and refuses one that is foreign, newer or damaged.
template <typename Convert>
auto load_saved(const SavedFile& file, std::string_view kind, int version, const Convert& convert) {
  const Json& object = file.json();
  const auto refusal = [&](std::string_view cause) {
    return Error(fmt::format("Cannot read {}: {}.", printable(file.origin()), cause));
  };
  if (file.kind() != kind) {
    throw refusal(fmt::format("it was not saved by 'dryfit {}'", kind));
  }
  try {
    if (object.at("version").get<double>() > version) throw refusal("a newer dryfit saved it. Upgrade");
    check_figures(object);
    return convert(object);
  } catch (const Json::exception& error) {
    throw refusal(fmt::format("it is damaged ({})", describe(error)));
  }
}

}  // namespace dryfit
