// The changes that alter the training, which `fit` lists apart.

#include <fmt/format.h>

#include <array>

#include "search/levers.h"

namespace dryfit {
namespace {

constexpr std::int64_t kLoraRank = 16;

int architecture_of(const Trial& trial) { return trial.estimate.recording->gpu.architecture(); }

bool is_single_precision(const Trial& trial) {
  const std::string precision = setting_of(trial, "precision");
  return precision == "fp32" || precision == "tf32";
}

Lever mixed_precision() {
  return {.kind = "mixed-precision",
          .may_help = [](const Trial& trial) { return is_single_precision(trial) && !trial.options.inference; },
          .apply =
              [](Options& options, const Trial& given) {
                options.precision = architecture_of(given) >= 80 ? "bf16-mixed" : "fp16-mixed";
              },
          .describe = [](const Trial& planned) { return "precision " + planned.options.precision; }};
}

// Training in pure fp16 overflows, so a card without bf16 is offered this only for inference.
Lever half_precision() {
  return {.kind = "half-precision",
          .may_help =
              [](const Trial& trial) {
                return (is_single_precision(trial) || setting_of(trial, "precision").ends_with("mixed")) &&
                       (architecture_of(trial) >= 80 || trial.options.inference);
              },
          .apply = [](Options& options,
                      const Trial& given) { options.precision = architecture_of(given) >= 80 ? "bf16" : "fp16"; },
          .describe = [](const Trial& planned) { return planned.options.precision + " weights"; }};
}

bool trains_as_built(const Trial& trial) {
  return !trial.options.inference && !trial.options.lora && trial.options.gradient_case.empty() &&
         trial.options.freeze.empty();
}

// Where a model's work is mostly convolutions, adapters on its Linear layers would train only its head.
bool is_mostly_linear(const Trial& trial) {
  double lead = 0;
  for (const Signature& signature : trial.estimate.recording->signatures) {
    lead += signature.work.kind == KernelKind::convolution ? -signature.work.flops : signature.work.flops;
  }
  return lead > 0;
}

Lever low_rank_adapters() {
  return {.kind = "lora",
          .may_help = [](const Trial& trial) { return trains_as_built(trial) && is_mostly_linear(trial); },
          .apply = [](Options& options, const Trial& /*given*/) { options.lora = kLoraRank; },
          .describe = [](const Trial& /*planned*/) { return fmt::format("LoRA of rank {}", kLoraRank); }};
}

// Each change costs a search of its own, so it is tried only where what it shrinks takes a quarter of the card.
bool is_worth_shrinking(const Trial& trial, std::int64_t bytes) {
  return bytes > (trial.limit_bytes() - trial.estimate.memory.context_bytes) / 4;
}

Lever quantized_weights() {
  return {.kind = "quantize",
          .may_help =
              [](const Trial& trial) {
                const Options& options = trial.options;
                return is_open_to(trial, "quantize") && options.quantize.empty() && !is_sharded(options) &&
                       (trains_as_built(trial) || options.lora || options.inference) && is_mostly_linear(trial) &&
                       is_worth_shrinking(trial, at_peak(trial).parameters);
              },
          .apply =
              [](Options& options, const Trial& given) {
                options.quantize = "nf4";
                if (trains_as_built(given)) options.lora = kLoraRank;
              },
          .describe =
              [](const Trial& planned) {
                const std::optional<std::int64_t> rank = planned.options.lora;
                return rank ? fmt::format("4-bit weights under LoRA of rank {}", *rank) : "4-bit weights";
              },
          .is_drastic = true};
}

bool has_large_adam_state(const Trial& trial) {
  return uses_adam(trial.options) && is_worth_shrinking(trial, at_peak(trial).optimizer);
}

Lever eight_bit_optimizer() {
  return {.kind = "adamw-8bit",
          .may_help = [](const Trial& trial) { return has_large_adam_state(trial) && !is_sharded(trial.options); },
          .apply = [](Options& options, const Trial& /*given*/) { options.optimizer = "adamw-8bit"; },
          .describe = [](const Trial& /*planned*/) { return std::string("8-bit AdamW"); },
          .is_drastic = true};
}

Lever factored_optimizer() {
  return {.kind = "adafactor",
          .may_help = [](const Trial& trial) { return has_large_adam_state(trial) && !is_sharded(trial.options); },
          .apply = [](Options& options, const Trial& /*given*/) { options.optimizer = "adafactor"; },
          .describe = [](const Trial& /*planned*/) { return std::string("Adafactor"); },
          .is_drastic = true};
}

Lever muon_optimizer() {
  return {.kind = "muon",
          .may_help =
              [](const Trial& trial) {
                return has_large_adam_state(trial) && !is_sharded(trial.options) && is_mostly_linear(trial);
              },
          .apply = [](Options& options, const Trial& /*given*/) { options.optimizer = "muon"; },
          .describe = [](const Trial& /*planned*/) { return std::string("Muon"); },
          .is_drastic = true};
}

Lever freezing() {
  return {
      .kind = "freeze",
      .may_help = trains_as_built,
      .apply = [](Options& options, const Trial& /*given*/) { options.gradient_case = "surgical-last"; },
      .describe = [](const Trial& /*planned*/) { return std::string("train only the last quarter of the layers"); }};
}

Lever lighter_optimizer() {
  return {.kind = "optimizer",
          .may_help = [](const Trial& trial) { return rule_of(trial.options) > OptimizerRule::sgd; },
          .apply = [](Options& options,
                      const Trial& /*given*/) { options.optimizer = uses_adam(options) ? "sgd-momentum" : "sgd"; },
          .describe =
              [](const Trial& planned) {
                return std::string(rule_of(planned.options) == OptimizerRule::sgd ? "plain SGD" : "SGD with momentum");
              }};
}

}  // namespace

std::span<const Lever> training_levers() {
  static const std::array levers = {mixed_precision(),    half_precision(), low_rank_adapters(),
                                    quantized_weights(),  freezing(),       eight_bit_optimizer(),
                                    factored_optimizer(), muon_optimizer(), lighter_optimizer()};
  return levers;
}

}  // namespace dryfit
