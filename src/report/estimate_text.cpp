#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "dryfit/internal/analysis.h"
#include "dryfit/summary.h"
#include "dryfit/units.h"
#include "report/estimate_wording.h"
#include "report/table.h"

namespace dryfit {
namespace {

constexpr std::size_t kHoldersShown = 3;
constexpr std::size_t kNameWidth = 72;

std::string share_of_peak(std::int64_t bytes, const MemorySummary& memory) {
  return percent(static_cast<double>(bytes), static_cast<double>(memory.peak_allocated_bytes));
}

std::string composition(const MemorySummary& memory) {
  constexpr double kBarWidth = 40;
  Table table("lrrl");
  for (std::size_t index = 0; index < kCategoryCount; ++index) {
    const auto category = static_cast<Category>(index);
    const std::int64_t bytes = memory.at_peak_bytes[category];
    if (bytes == 0) continue;
    const double share = static_cast<double>(bytes) / static_cast<double>(memory.peak_allocated_bytes);
    table.add({std::string(to_string(category)), format_bytes(bytes), share_of_peak(bytes, memory),
               std::string(std::lround(kBarWidth * share), '#')});
  }
  return table.text("  ");
}

std::string holders(const MemorySummary& memory) {
  Table table("lrrl");
  const auto add = [&](const char* title, const std::vector<Holder>& list, bool counted) {
    for (std::size_t index = 0; index < std::min(list.size(), kHoldersShown); ++index) {
      const Holder& holder = list[index];
      const std::string count = counted && holder.tensors > 1 ? fmt::format(" ({} of them)", holder.tensors) : "";
      table.add({index == 0 ? title : "", format_bytes(holder.bytes), share_of_peak(holder.bytes, memory),
                 shorten(holder.name, kNameWidth) + count});
    }
  };
  add("modules", memory.modules, false);
  add("tensors", memory.tensors, true);
  add("lines", memory.lines, false);
  return memory.tensors.empty() ? "" : "\nHolding most of the peak\n" + table.text("  ");
}

std::string time_section(const Estimate& estimate) {
  std::string text = "\n" + wrap("", time_sentences(estimate));
  if (!estimate.time || estimate.time->step_seconds == 0) return text;
  const StepTime& time = *estimate.time;
  Table table("ll");
  const auto add = [&](const char* title, const std::vector<TimeShare>& shares, std::size_t most) {
    std::vector<std::string> parts;
    for (const TimeShare& share : shares) {
      if (parts.size() == most || share.seconds < 0.005 * time.step_seconds) continue;
      parts.push_back(fmt::format("{} {}", shorten(share.name, 30), percent(share.seconds, time.step_seconds)));
    }
    if (!parts.empty()) table.add({title, join(parts, ", ")});
  };
  add("bound by", time.bounds, time.bounds.size());
  add("phases", time.phases, time.phases.size());
  add("modules", time.modules, 2);
  add("operations", time.operations, kHoldersShown);
  if (time.communication_seconds > 0) {
    table.add({"communication",
               fmt::format("{} exposed, of {} in all (unvalidated)", format_seconds(time.exposed_communication_seconds),
                           format_seconds(time.communication_seconds))});
  }
  if (time.weight_gradient_seconds > 0) {
    table.add({"weight gradients", percent(time.weight_gradient_seconds, time.step_seconds)});
  }
  return text + table.text("  ");
}

std::string activations_line(const ModelSummary& model) {
  constexpr std::size_t kMostListed = 4;
  std::vector<const Layer*> layers;
  for (const Layer& layer : model.layers) {
    if (layer.activation_elements > 0) layers.push_back(&layer);
  }
  std::string total = format_count(model.activation_elements) + " elements";
  if (layers.empty()) return total;
  if (layers.size() > kMostListed) {
    const Layer* largest = std::ranges::max(layers, {}, &Layer::activation_elements);
    return fmt::format("{} in {} layers; most in {} ({})", total, format_count(std::ssize(layers)),
                       shorten(largest->name, 30), format_count(largest->activation_elements));
  }
  std::vector<std::string> parts;
  parts.reserve(layers.size());
  for (const Layer* layer : layers) parts.push_back(layer->name + " " + format_count(layer->activation_elements));
  return fmt::format("{}: {}", total, join(parts, "; "));
}

std::string model_figures(const Estimate& estimate) {
  Table table("ll");
  table.add({"Parameters", fmt::format("{} ({} trainable)", format_count(estimate.model.parameters),
                                       format_count(estimate.model.trainable_parameters))});
  table.add({"Layer outputs", activations_line(estimate.model)});
  if (const auto saved = estimate.memory.saved_for_backward_bytes)
    table.add({"Saved for backward", format_bytes(*saved)});
  const FlopSummary& flops = estimate.flops;
  table.add(
      {"Work per step",
       fmt::format("{} forward, {} backward{}", format_flops(flops.forward), format_flops(flops.backward),
                   flops.recomputed > 0 ? fmt::format(" ({} of it recomputed)", format_flops(flops.recomputed)) : "")});
  return "\n" + table.text();
}

std::string layer_table(const ModelSummary& model) {
  Table table("llrrrrrrr");
  table.add({"layer", "type", "calls", "parameters", "output elements", "at the peak", "forward", "backward", "time"});
  for (const Layer& layer : model.layers) {
    if (is_idle(layer)) continue;
    table.add({layer.name, layer.type, layer.calls > 0 ? format_count(layer.calls) : "", format_count(layer.parameters),
               format_count(layer.activation_elements), format_bytes(layer.at_peak_bytes),
               format_flops(layer.forward_flops), format_flops(layer.backward_flops),
               layer.seconds > 0 ? format_seconds(layer.seconds) : ""});
  }
  return "\n" + table.text();
}

}  // namespace

std::string to_text(const Estimate& estimate, bool layers) {
  const MemorySummary& memory = estimate.memory;
  std::string text = wrap("", heading(*estimate.recording)) + "\n";
  for (const std::string& sentence : verdict(estimate)) text += wrap("", sentence);
  text += "\n" + wrap("", fmt::format("Peak {} allocated, {} reserved. {}", format_bytes(memory.peak_allocated_bytes),
                                      format_bytes(memory.peak_reserved_bytes), peak_timing(estimate)));
  // After an error, more would push it off the screen, and would describe only the start of a step.
  if (estimate.recording->cut_short && estimate.recording->steps.empty() && !estimate.out_of_memory)
    return text + assumptions_text(estimate.assumptions);
  text += composition(memory) + holders(memory) + time_section(estimate) + model_figures(estimate);
  if (layers) text += layer_table(estimate.model);
  return text + assumptions_text(estimate.assumptions);
}

}  // namespace dryfit
