#include <fmt/format.h>

#include "base/text.h"
#include "dryfit/internal/analysis.h"
#include "dryfit/units.h"
#include "report/document.h"
#include "report/estimate_wording.h"
#include "report/memory_charts.h"
#include "report/table.h"

namespace dryfit {
namespace {

Json share_cell(double part, double whole) { return whole > 0 ? Json(part / whole) : Json(); }

Json peak_share_cell(std::int64_t bytes, const MemorySummary& memory) {
  return share_cell(static_cast<double>(bytes), static_cast<double>(memory.peak_allocated_bytes));
}

std::vector<Figure> headline_figures(const Estimate& estimate) {
  const MemorySummary& memory = estimate.memory;
  std::vector<Figure> figures = {{"Peak allocated", format_bytes(memory.peak_allocated_bytes),
                                  format_bytes(memory.peak_reserved_bytes) + " reserved"}};
  if (memory.saved_for_backward_bytes) {
    figures.push_back({"Saved for backward", format_bytes(*memory.saved_for_backward_bytes),
                       "forward peak " + format_bytes(memory.forward_peak_bytes)});
  }
  if (const auto& time = estimate.time) {
    figures.push_back(
        {"Predicted time", format_seconds(time->step_seconds),
         fmt::format("likely {} to {}", format_seconds(time->low_seconds), format_seconds(time->high_seconds))});
  }
  figures.push_back({"Parameters", format_count(estimate.model.parameters),
                     format_count(estimate.model.trainable_parameters) + " trainable"});
  figures.push_back({"Work per step", format_flops(estimate.flops.forward + estimate.flops.backward),
                     format_flops(estimate.flops.forward) + " forward"});
  return figures;
}

Section timeline_section(const Estimate& estimate) {
  const MemorySummary& memory = estimate.memory;
  Sheet sheet{
      {{"category", "category"}, {"at_peak_bytes", "at the peak", Unit::bytes}, {"share", "share", Unit::share}}};
  for (const Category category : kCategories) {
    const std::int64_t bytes = memory.at_peak_bytes[category];
    if (bytes > 0) sheet.rows.push_back({to_string(category), bytes, peak_share_cell(bytes, memory)});
  }
  return {.id = "memory",
          .title = memory.peak.step > 0 ? "Memory over the step" : "Memory over the run",
          .note = fmt::format("The peak is {}. {}", format_bytes(memory.peak_allocated_bytes), peak_timing(estimate)),
          .sheet = std::move(sheet),
          .chart = timeline_chart(estimate),
          .with_table = false};
}

Section holders_section(const std::string& noun, const std::vector<Holder>& holders, const MemorySummary& memory) {
  constexpr std::size_t kMostRows = 10;
  Sheet sheet{{{noun, noun},
               {"tensors", "tensors", Unit::count},
               {"at_peak_bytes", "at the peak", Unit::bytes},
               {"share", "share", Unit::share}}};
  for (const Holder& holder : holders) {
    sheet.rows.push_back({holder.name, holder.tensors, holder.bytes, peak_share_cell(holder.bytes, memory)});
  }
  return {.id = noun + "s",
          .title = fmt::format("The {}s that hold most of the peak", noun),
          .sheet = sheet.cut_to(kMostRows),
          .half_width = true};
}

Section time_shares_section(const std::string& noun, const std::vector<TimeShare>& shares, double step_seconds) {
  Sheet sheet{{{noun, noun}, {"seconds", "time", Unit::seconds}, {"share", "share", Unit::share}}};
  for (const TimeShare& share : shares) {
    sheet.rows.push_back({share.name, share.seconds, share_cell(share.seconds, step_seconds)});
  }
  return {.id = noun + "-time",
          .title = "Predicted time by " + noun,
          .sheet = std::move(sheet),
          .chart = bar_chart(1),
          .with_table = false,
          .half_width = true};
}

Section layers_section(const Estimate& estimate) {
  Sheet sheet{.columns = {{"layer", "layer"},
                          {"type", "type"},
                          {"calls", "calls", Unit::count},
                          {"parameters", "parameters", Unit::count},
                          {"activation_elements", "output elements", Unit::count},
                          {"at_peak_bytes", "at the peak", Unit::bytes},
                          {"forward_flops", "forward", Unit::flops},
                          {"backward_flops", "backward", Unit::flops},
                          {"seconds", "time", Unit::seconds}},
              .ranked_by = 5};
  for (const Layer& layer : estimate.model.layers) {
    if (is_idle(layer)) continue;
    sheet.rows.push_back({layer.name, layer.type, layer.calls, layer.parameters, layer.activation_elements,
                          layer.at_peak_bytes, json_count(layer.forward_flops), json_count(layer.backward_flops),
                          estimate.time ? Json(layer.seconds) : Json()});
  }
  return {.id = "layers",
          .title = "Layers",
          .note = "A layer's figures leave out its children's.",
          .sheet = std::move(sheet)};
}

}  // namespace

Document document_of(const Estimate& estimate) {
  const Recording& recording = *estimate.recording;
  const MemorySummary& memory = estimate.memory;
  Document document{
      .title = fmt::format("{} on {}", recording.title, recording.gpu.name),
      .subtitle = recording.gpu.product + (recording.settings.empty() ? "" : ": ") + settings_text(recording.settings),
      .verdict = verdict(estimate),
      .figures = headline_figures(estimate),
      .main_section = "layers",
      .notes = estimate.assumptions,
      .footer = provenance(recording)};
  if (memory.limit_bytes || !estimate.fits) document.tone = estimate.fits ? Document::Tone::good : Document::Tone::bad;
  document.verdict.push_back(time_sentences(estimate));
  std::vector<Section>& sections = document.sections;
  if (memory.peak_allocated_bytes > 0) {
    sections.push_back(timeline_section(estimate));
    sections.push_back(
        {.id = "tree",
         .title = "What is live at the peak",
         .note = "Click a module to zoom in, and the path above to zoom out. The colours are the categories'; "
                 "a grey module holds a mixture.",
         .chart = tree_chart(estimate)});
  }
  sections.push_back(holders_section("tensor", memory.tensors, memory));
  sections.push_back(holders_section("line", memory.lines, memory));
  if (const auto& time = estimate.time) {
    sections.push_back(time_shares_section("module", time->modules, time->step_seconds));
    sections.push_back(time_shares_section("operation", time->operations, time->step_seconds));
  }
  sections.push_back(layers_section(estimate));
  return document;
}

}  // namespace dryfit
