#include <fmt/format.h>
#include <algorithm>
#include "base/text.h"
#include "dryfit/units.h"
#include "report/documents/wording.h"
#include "report/json/saved_result.h"

namespace dryfit {
namespace {

Json measured_row(const Study& study, const MeasuredCase& row) {
  if (!row.memory) {
    Json cells = {row.model, row.gradient_case, nullptr, row.failed ? "failed" : "skipped"};
    cells[13] = json_or_null(row.skipped);
    return cells;
  }
  const Samples& seconds = row.seconds;
  const auto ratios = study.ratios_to_all(row);
  return {row.model,
          row.gradient_case,
          seconds.min(),
          seconds.median(),
          seconds.deviation(),
          seconds.samples.size(),
          row.memory->forward_peak_bytes,
          row.memory->after_forward_bytes,
          row.memory->peak_bytes,
          row.memory->saved_for_backward_bytes,
          ratios ? Json(ratios->first) : Json(),
          ratios ? Json(ratios->second) : Json(),
          row.trainable_parameters};
}

/// The rows of `model`, or of all models if that is null.
Sheet measured_sheet(const Study& study, const std::string* model = nullptr) {
  Sheet sheet{{{"model", "model"},
               {"case", "case"},
               {"min_seconds", "min", Unit::seconds},
               {"median_seconds", "median", Unit::seconds},
               {"std_seconds", "", Unit::spread, true},
               {"repeats", "runs", Unit::count},
               {"forward_peak_bytes", "forward peak", Unit::bytes},
               {"after_forward_bytes", "after forward", Unit::bytes},
               {"peak_bytes", "peak", Unit::bytes},
               {"saved_for_backward_bytes", "saved", Unit::bytes},
               {"time_to_all", "to all", Unit::ratio},
               {"forward_peak_to_all", "to all", Unit::ratio},
               {"trainable_parameters", "trainable", Unit::count},
               {"skipped", "skipped"}}};
  for (const MeasuredCase& row : study.rows) {
    if (model == nullptr || row.model == *model) sheet.rows.push_back(measured_row(study, row));
  }
  return sheet;
}

Section measured_section(const Study& study, const std::string& model) {
  Section section{.title = model,
                  .sheet = measured_sheet(study, &model)
                               .filled_columns({"case", "median_seconds", "std_seconds", "min_seconds", "repeats",
                                                "time_to_all", "forward_peak_bytes", "forward_peak_to_all",
                                                "saved_for_backward_bytes", "peak_bytes"})};
  for (const MeasuredCase& row : study.rows) {
    if (row.model != model || !row.skipped) continue;
    section.remarks.push_back(
        fmt::format("{} {}. {}", row.gradient_case, row.failed ? "failed" : "is skipped", *row.skipped));
  }
  return section;
}

std::string share_percent(double share) { return fmt::format("{:.1f}%", 100 * share); }

std::string time_share_sentences(const WhatIf& what_if, const WeightShare& time) {
  std::string text = fmt::format("Time: they take {}", share_percent(time.share));
  if (time.uncertainty) text += " ± " + share_percent(*time.uncertainty);
  text += fmt::format(" of a {} step ({}).", format_seconds(time.all),
                      time.uncertainty ? fmt::format("95% interval, {} rounds", what_if.rounds) : "one round");
  if (!time.uncertainty || *time.uncertainty >= time.share) text += " That may be only noise: raise --repeats.";
  return text;
}

std::string memory_share_sentences(const WeightShare& lean, const WeightShare& stock) {
  const auto bytes = [](double count) { return format_bytes(static_cast<std::int64_t>(count)); };
  return fmt::format(
      "Memory: with lean backward (--lean) they account for {} of a {} forward peak. With stock layers it is {} of "
      "{}{}.",
      share_percent(lean.share), bytes(lean.all), share_percent(stock.share), bytes(stock.all),
      stock.share < lean.share / 2 ? ", because the inputs are kept even when the weights are frozen" : "");
}

Sheet savings_sheet(const WhatIf& what_if) {
  Sheet sheet{{{"factor", "if they cost"},
               {"time", "a step would be"},
               {"memory", what_if.time ? "and need" : "a step would need"}}};
  const auto& any = what_if.time ? what_if.time : what_if.memory;
  for (std::size_t index = 0; any && index < any->savings.size(); ++index) {
    Json& row = sheet.rows.emplace_back(Json::array({fmt::format("{:g}% of that", 100 * any->savings[index].factor)}));
    if (what_if.time) {
      const Saving& saving = what_if.time->savings.at(index);
      row[1] = fmt::format("{:.2f}x as fast ({})", saving.speedup, format_seconds(saving.cost * what_if.time->all));
    }
    if (what_if.memory) row[2] = share_percent(1 - what_if.memory->savings.at(index).cost) + " less memory when lean";
  }
  return sheet;
}

Section what_if_section(const WhatIf& what_if) {
  if (what_if.skipped) {
    return {.title = "What the weight gradients cost",
            .lead = {fmt::format("The what-if of {} is skipped. {}", what_if.model, *what_if.skipped)},
            .brief = {.titled = false}};
  }
  std::string layers = what_if.weights == "linear" ? "linear layers" : "convolutions";
  if (what_if.weights == "both") layers += " and linear layers";
  Section section{.title = fmt::format("What the weight gradients of the {} cost in {}", layers, what_if.model),
                  .sheet = savings_sheet(what_if)};
  if (!what_if.tied.empty()) {
    section.lead.push_back(
        fmt::format("They include {}, which another kind of layer shares.", join(what_if.tied, ", ")));
  }
  if (what_if.time) section.lead.push_back(time_share_sentences(what_if, *what_if.time));
  if (what_if.memory && what_if.stock_memory) {
    section.lead.push_back(memory_share_sentences(*what_if.memory, *what_if.stock_memory));
  }
  return section;
}

Sheet shares_sheet(const std::vector<WhatIf>& what_ifs) {
  Sheet sheet;
  for (const char* key : {"model", "weights", "quantity", "unit", "all", "with_input", "without_weights", "share",
                          "uncertainty", "factor", "cost"}) {
    sheet.columns.push_back({key});
  }
  for (const WhatIf& what_if : what_ifs) {
    for (const auto& [name, unit, field] : kShareFields) {
      const auto& share = what_if.*field;
      for (const Saving& saving : share ? share->savings : std::vector<Saving>()) {
        sheet.rows.push_back({what_if.model, what_if.weights, name, unit, share->all, share->with_input,
                              share->without_weights, share->share, json_or_null(share->uncertainty), saving.factor,
                              saving.cost});
      }
    }
  }
  return sheet;
}

}  // namespace

Document document_of(const WhatIf& what_if) {
  Document document{.sections = {what_if_section(what_if)}, .csv = shares_sheet({what_if})};
  if (const auto cost = what_if.case_cost) {
    document.verdict = {fmt::format("The case {} {}.", what_if.gradient_case,
                                    what_if.time
                                        ? "takes " + format_seconds(*cost)
                                        : "has a forward peak of " + format_cell(*cost, {.unit = Unit::bytes}))};
  }
  return document;
}

Document document_of(const Study& study) {
  Document document{.title = "Forward, loss and backward",
                    .subtitle = settings_text(study.settings),
                    .details = {"Measured with " + settings_text(study.machine)},
                    .csv = measured_sheet(study)};
  document.sections.push_back({.id = "cases",
                               .title = "Time against memory, per case",
                               .hint = "The bars are one standard deviation.",
                               .sheet = document.csv,
                               .shown = Shown::page,
                               .chart = {{"kind", "scatter"},
                                         {"series", "model"},
                                         {"label", "case"},
                                         {"x", "forward_peak_bytes"},
                                         {"y", "median_seconds"},
                                         {"spread", "std_seconds"}},
                               .with_table = false});
  for (const MeasuredCase& row : study.rows) {
    if (&row != &*std::ranges::find(study.rows, row.model, &MeasuredCase::model)) continue;
    document.sections.push_back(measured_section(study, row.model));
    for (const WhatIf& what_if : study.what_if) {
      if (what_if.model == row.model) document.sections.push_back(what_if_section(what_if));
    }
  }
  document.sections.push_back(list_section(study.warnings(), "Warnings"));
  document.sections.push_back(list_section(study.assumptions));
  return document;
}

std::string to_csv(const Study& study) { return to_csv(measured_sheet(study)); }
std::string to_csv(const std::vector<WhatIf>& what_ifs) { return to_csv(shares_sheet(what_ifs)); }

}  // namespace dryfit
