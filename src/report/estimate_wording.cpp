#include "report/estimate_wording.h"

#include <fmt/format.h>

#include <cctype>
#include <cmath>

#include "base/text.h"
#include "dryfit/units.h"
#include "report/table.h"

namespace dryfit {
namespace {

// cuDNN's workspace and the context vary by this much between driver and library versions.
constexpr double kNarrowMargin = 0.03;

std::string describe(const Moment& moment) {
  constexpr std::array kPhrases = {"set-up", "the forward pass", "recomputation", "the backward pass",
                                   "the optimizer's update"};
  std::string text = fmt::format("in {}", kPhrases.at(static_cast<std::size_t>(moment.phase)));
  if (moment.step > 0) text += fmt::format(" of step {}", moment.step);
  if (!moment.operation.empty()) text += ", at " + moment.operation;
  if (!moment.module.empty())
    text += (std::isdigit(static_cast<unsigned char>(moment.module[0])) != 0 ? " in layer " : " in ") + moment.module;
  return text;
}

std::string describe_failure(const Moment& moment) {
  return describe(moment) + (moment.source.empty() ? "" : fmt::format(" ({})", moment.source));
}

std::vector<std::string> answer(const Estimate& estimate) {
  const MemorySummary& memory = estimate.memory;
  const Recording& recording = *estimate.recording;
  const std::string need = fmt::format("{} ({} reserved + {} CUDA context)", format_bytes(memory.needed_bytes),
                                       format_bytes(memory.peak_reserved_bytes), format_bytes(memory.context_bytes));
  if (recording.out_of_memory && recording.out_of_memory->raised && estimate.out_of_memory) {
    return {
        fmt::format("DOES NOT FIT: out of memory on a request for {}, {}.",
                    format_bytes(recording.out_of_memory->requested_bytes), describe_failure(*estimate.out_of_memory)),
        "The figures cover what ran. With --memory unlimited they show the whole need."};
  }
  if (recording.cut_short)
    return {fmt::format("NO VERDICT: the script failed or was interrupted. Until then it needed {}.", need)};
  if (!memory.limit_bytes || !memory.spare_bytes) return {fmt::format("NEEDS {}. No memory limit was set.", need)};
  const std::int64_t spare = *memory.spare_bytes;
  std::vector<std::string> sentences = {fmt::format("{}: it needs {} of {}.",
                                                    estimate.fits
                                                        ? fmt::format("FITS with {} to spare", format_bytes(spare))
                                                        : fmt::format("DOES NOT FIT by {}", format_bytes(-spare)),
                                                    need, format_bytes(*memory.limit_bytes))};
  if (estimate.out_of_memory) {
    sentences.push_back(fmt::format("The card would run out {}.", describe_failure(*estimate.out_of_memory)));
  } else if (recording.allocator_retries > 0) {
    sentences.emplace_back("It fits only because the allocator releases its cache and retries, which slows a step.");
  }
  if (estimate.fits && static_cast<double>(spare) < kNarrowMargin * static_cast<double>(*memory.limit_bytes)) {
    sentences.emplace_back("That is a narrow margin: another driver or library version can take more.");
  }
  return sentences;
}

}  // namespace

std::string settings_text(const Settings& settings) {
  std::vector<std::string> parts;
  parts.reserve(settings.size());
  for (const auto& [name, value] : settings) parts.push_back(value.empty() ? name : fmt::format("{} {}", name, value));
  return join(parts, ", ");
}

bool is_idle(const Layer& layer) {
  return layer.calls == 0 && layer.parameters == 0 && layer.at_peak_bytes == 0 &&
         layer.forward_flops + layer.backward_flops + layer.seconds == 0;
}

std::string provenance(const Recording& recording) {
  return fmt::format("Predicted on a virtual GPU by dryfit {} with torch {}.", recording.dryfit_version,
                     recording.torch_version);
}

std::string heading(const Recording& recording) {
  return fmt::format("{} on {}{}{}{}", recording.title, recording.gpu.name,
                     recording.gpu.product == recording.gpu.name ? "" : " (" + recording.gpu.product + ")",
                     recording.settings.empty() ? "" : ": ", settings_text(recording.settings));
}

std::vector<std::string> verdict(const Estimate& estimate) {
  std::vector<std::string> sentences = answer(estimate);
  for (const std::string& warning : estimate.warnings) sentences.push_back("Warning: " + warning);
  return sentences;
}

std::string peak_timing(const Estimate& estimate) {
  if (estimate.memory.peak_allocated_bytes == 0) return "Nothing was put on the GPU.";
  return fmt::format("It falls {}.", describe(estimate.memory.peak));
}

std::string format_rate(double rate) {
  return rate < 100 ? fmt::format("{:.3g}", rate) : format_count(std::llround(rate));
}

std::string time_sentences(const Estimate& estimate) {
  if (!estimate.time) return "No time is predicted. " + estimate.why_no_time;
  const StepTime& time = *estimate.time;
  if (time.step_seconds == 0) return "No kernel ran.";
  std::string text = fmt::format("{} about {} (likely {} to {}){}",
                                 estimate.recording->steps.empty() ? "The GPU's work takes" : "A step takes",
                                 format_seconds(time.step_seconds), format_seconds(time.low_seconds),
                                 format_seconds(time.high_seconds), estimate.fits ? "" : ", given the memory");
  if (time.tokens_per_second) {
    text += fmt::format(", {} tokens/s", format_rate(*time.tokens_per_second));
  } else if (time.samples_per_second) {
    text += fmt::format(", {} samples/s", format_rate(*time.samples_per_second));
  }
  text += fmt::format(", at {} of the card's peak FLOP rate. It is bound by {}.", percent(time.flop_utilization, 1),
                      time.bound);
  if (time.checked_share < 0.75) {
    text += fmt::format(" The range is wide because {} of it is work unlike the measured steps behind dryfit's rates.",
                        percent(1 - time.checked_share, 1));
  }
  return text;
}

}  // namespace dryfit
