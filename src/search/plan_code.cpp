#include "search/plan_code.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/options/choices.h"
#include "core/options/option_table.h"

namespace dryfit {
namespace {

bool updates_parameters(const Options& options) {
  return !options.inference && parse_optimizer(options.optimizer).rule != OptimizerChoice::Rule::none;
}

bool uses_muon(const Options& options) {
  return parse_optimizer(options.optimizer).rule == OptimizerChoice::Rule::muon;
}

std::string optimizer_code(const Trial& planned) {
  constexpr auto kHooks =
      "def update(p):\n"
      "    optimizers[p].step()\n"
      "    optimizers[p].zero_grad()\n"
      "for p in optimizers:\n"
      "    p.register_post_accumulate_grad_hook(update)\n";
  return planned.code_of("optimizer") + (planned.options.step_in_backward ? kHooks : "");
}

// The trained parameters are the last ones, and any that those layers share with earlier ones.
std::string freezing_code(const Recording& recording) {
  const std::vector<Parameter>& parameters = recording.parameters;
  std::size_t first = parameters.size();
  while (first > 0 && parameters[first - 1].trainable) --first;
  std::vector<std::size_t> shared;
  for (std::size_t index = 0; index < first; ++index) {
    if (parameters[index].trainable) shared.push_back(index);
  }
  return fmt::format("for index, p in enumerate(model.parameters()):\n    p.requires_grad_(index >= {}{})\n", first,
                     shared.empty() ? "" : fmt::format(" or index in [{}]", fmt::join(shared, ", ")));
}

std::string setup_code(const Options& before, const Trial& planned) {
  const Options& after = planned.options;
  const Precision precision = parse_precision(after.precision);
  const bool recast =
      after.precision != before.precision && (precision == Precision::bf16 || precision == Precision::fp16);
  std::string code;
  if (after.allocator != before.allocator) {
    code += fmt::format("torch._C._accelerator_setAllocatorSettings(\"{}\")\n", after.allocator.value_or(""));
  }
  if (after.lean && !before.lean) code += "import dryfit\n";
  if (recast) code += fmt::format("model.to(torch.{})\n", precision == Precision::bf16 ? "bfloat16" : "float16");
  if (after.liger != before.liger) code += planned.code_of("liger");
  if (after.quantize != before.quantize) code += planned.code_of("quantize");
  if (after.checkpoint_blocks != before.checkpoint_blocks) code += planned.code_of("checkpoint-blocks");
  if (after.lora != before.lora) code += planned.code_of("lora");
  if (after.compile != before.compile) code += planned.code_of("compile");
  if (after.gradient_case != before.gradient_case) code += freezing_code(*planned.estimate.recording);
  if (after.optimizer != before.optimizer || after.step_in_backward != before.step_in_backward ||
      after.lora != before.lora) {
    code += optimizer_code(planned);
  }
  if (after.precision != before.precision && precision == Precision::fp16_mixed)
    code += "scaler = torch.amp.GradScaler()\n";
  return code;
}

bool is_mixed(Precision precision) { return precision == Precision::bf16_mixed || precision == Precision::fp16_mixed; }

std::string step_code(const Options& before, const Options& after) {
  const Precision precision = parse_precision(after.precision);
  const bool recasts =
      after.precision != before.precision && (is_mixed(precision) || is_mixed(parse_precision(before.precision)));
  if (after.inference ||
      (after.accumulate == before.accumulate && after.lean == before.lean &&
       after.step_in_backward == before.step_in_backward && !recasts && uses_muon(after) == uses_muon(before))) {
    return "";
  }
  const bool steps = updates_parameters(after) && !after.step_in_backward;
  const bool scales = precision == Precision::fp16_mixed;
  std::string code = after.step_in_backward ? "" : "model.zero_grad()\n";
  std::string indent;
  const auto line = [&](const std::string& text) { code += indent + text + "\n"; };
  const auto open = [&](const std::string& text) {
    line(text);
    indent += "    ";
  };
  if (after.accumulate > 1)
    open(fmt::format("for _ in range({}):  # batches now hold {} each", after.accumulate, after.batch));
  if (after.lean) open("with dryfit.lean():");
  if (is_mixed(precision))
    open(fmt::format("with torch.autocast(\"cuda\", torch.{}):", scales ? "float16" : "bfloat16"));
  line("loss = compute_loss(next(batches))");
  if (is_mixed(precision)) indent.resize(indent.size() - 4);
  const std::string share = after.accumulate > 1 ? fmt::format("loss / {}", after.accumulate) : "loss";
  line(fmt::format("{}.backward()", scales || after.accumulate > 1
                                        ? fmt::format("{}({})", scales ? "scaler.scale" : "", share)
                                        : share));
  if (steps && uses_muon(after)) code += "for optimizer in optimizers:\n    ";
  if (steps) code += scales ? "scaler.step(optimizer)\nscaler.update()\n" : "optimizer.step()\n";
  return code;
}

void add_notes(Plan& plan, const Trial& given, const Trial& planned) {
  const Options& before = given.options;
  const Options& after = planned.options;
  const bool has_batch_norm = given.trains_batch_norm();
  const bool checkpoints = after.checkpoint_blocks != before.checkpoint_blocks;
  const auto note = [&](bool applies, std::string text) {
    if (applies) plan.notes.push_back(std::move(text));
  };
  note(has_batch_norm && after.batch != before.batch,
       "Batch norm takes its statistics from each micro-batch, so the results differ a little.");
  note(has_batch_norm && checkpoints, "Batch norm in a checkpointed block updates its running statistics twice.");
  note(checkpoints && planned.code_of("checkpoint-blocks").empty(),
       fmt::format("In C++, run the forward pass under a dryfit::BlockPolicy({}).",
                   after.checkpoint_blocks.value_or(0)));
  note(after.quantize != before.quantize,
       "Quantize before the model moves to the GPU. With transformers, give from_pretrained a BitsAndBytesConfig.");
  note(after.liger != before.liger, "With Liger's fused loss, a training step returns no logits.");
  note(after.allocator != before.allocator, "Set the allocator before the first tensor moves to the GPU.");
  note(after.step_in_backward && !before.step_in_backward,
       "The gradients never all exist at once, so they cannot be clipped by their total norm.");
  note(after.precision != before.precision && !is_mixed(parse_precision(after.precision)),
       "Cast floating-point inputs too, and cast the model before it moves to the GPU.");
}

}  // namespace

void add_instructions(Plan& plan, const Trial& given, const Trial& planned) {
  plan.setup_code = setup_code(given.options, planned);
  plan.step_code = step_code(given.options, planned.options);
  plan.arguments = changed_arguments(given.options, planned.options);
  add_notes(plan, given, planned);
}

}  // namespace dryfit
