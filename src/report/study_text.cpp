#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "dryfit/study.h"
#include "dryfit/units.h"
#include "report/estimate_wording.h"
#include "report/table.h"

namespace dryfit {
namespace {

std::vector<std::string> measured_cells(const Study& study, const MeasuredCase& row) {
  if (!row.memory) return {row.gradient_case, row.failed ? "failed" : "skipped"};
  const auto ratios = study.ratios_to_all(row);
  return {row.gradient_case,
          format_seconds(row.seconds.median()),
          row.seconds.samples.size() > 1 ? "± " + format_seconds(row.seconds.deviation()) : "",
          format_seconds(row.seconds.min()),
          std::to_string(row.seconds.samples.size()),
          ratios ? fmt::format("{:.2f}", ratios->first) : "",
          format_bytes(row.memory->forward_peak_bytes),
          ratios ? fmt::format("{:.2f}", ratios->second) : "",
          format_bytes(row.memory->saved_for_backward_bytes),
          format_bytes(row.memory->peak_bytes)};
}

std::string measured_model_text(const Study& study, const std::string& model) {
  Table table("lrlrrrrrrr");
  const bool has_all = std::ranges::any_of(
      study.rows, [&](const MeasuredCase& row) { return row.model == model && study.ratios_to_all(row); });
  const std::string to_all = has_all ? "to all" : "";
  table.add({"case", "median", "", "min", "runs", to_all, "forward peak", to_all, "saved", "peak"});
  std::string reasons;
  for (const MeasuredCase& row : study.rows) {
    if (row.model != model) continue;
    table.add(measured_cells(study, row));
    if (row.skipped) {
      reasons +=
          wrap("  ", fmt::format("{} {}. {}", row.gradient_case, row.failed ? "failed" : "is skipped", *row.skipped));
    }
  }
  std::string text = "\n" + printable(model) + "\n" + table.text("  ") + reasons;
  for (const WhatIf& what_if : study.what_if) {
    if (what_if.model == model) text += "\n" + to_text(what_if);
  }
  return text;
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

std::string savings_table(const WhatIf& what_if) {
  const auto& any = what_if.time ? what_if.time : what_if.memory;
  if (!any) return "";
  Table table("lll");
  for (std::size_t index = 0; index < any->savings.size(); ++index) {
    std::vector<std::string> cells = {fmt::format("If they cost {:g}% of that,", 100 * any->savings[index].factor)};
    if (what_if.time) {
      const Saving& saving = what_if.time->savings.at(index);
      cells.push_back(fmt::format("a step would be {:.2f}x as fast ({}){}", saving.speedup,
                                  format_seconds(saving.cost * what_if.time->all), what_if.memory ? "" : "."));
    }
    if (what_if.memory) {
      cells.push_back(fmt::format("{}need {} less memory when lean.", what_if.time ? "and " : "a step would ",
                                  share_percent(1 - what_if.memory->savings.at(index).cost)));
    }
    table.add(std::move(cells));
  }
  return table.text("  ");
}

}  // namespace

std::string to_text(const WhatIf& what_if) {
  if (what_if.skipped)
    return wrap("", fmt::format("The what-if of {} is skipped. {}", what_if.model, *what_if.skipped));
  std::string layers = what_if.weights == "linear" ? "linear layers" : "convolutions";
  if (what_if.weights == "both") layers += " and linear layers";
  std::string text = wrap("", fmt::format("What the weight gradients of the {} cost in {}", layers, what_if.model));
  if (!what_if.tied.empty()) {
    text += wrap(
        "  ", fmt::format("They include {}, which another kind of layer shares.", printable(join(what_if.tied, ", "))));
  }
  if (what_if.time) text += wrap("  ", time_share_sentences(what_if, *what_if.time));
  if (what_if.memory && what_if.stock_memory) {
    text += wrap("  ", memory_share_sentences(*what_if.memory, *what_if.stock_memory));
  }
  return text + savings_table(what_if);
}

std::string to_text(const Study& study) {
  std::string text = wrap("", fmt::format("Forward, loss and backward{}{}", study.settings.empty() ? "" : ": ",
                                          settings_text(study.settings)));
  text += wrap("", fmt::format("Measured with {}", settings_text(study.machine)));
  std::vector<std::string> models;
  for (const MeasuredCase& row : study.rows) {
    if (std::ranges::find(models, row.model) != models.end()) continue;
    models.push_back(row.model);
    text += measured_model_text(study, row.model);
  }
  const std::vector<std::string> warnings = study.warnings();
  if (!warnings.empty()) text += "\nWarnings\n";
  for (const std::string& warning : warnings) text += wrap("  - ", warning);
  return text + assumptions_text(study.assumptions);
}

}  // namespace dryfit
