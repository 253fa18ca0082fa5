#include "cli/command.h"

#include <fmt/format.h>

#include <charconv>
#include <limits>

#include "base/text.h"
#include "dryfit/error.h"
#include "dryfit/gradient_case.h"
#include "dryfit/units.h"

namespace dryfit::cli {

std::int64_t parse_integer(std::string_view option, std::string_view text) {
  std::string digits = lower_case(trim(text));
  // A separator must have three digits after it: "1,5" is more likely a decimal or a list than fifteen.
  for (std::size_t at = digits.size(); at > 4 && (digits[at - 4] == ',' || digits[at - 4] == '_'); at -= 4)
    digits.erase(at - 4, 1);
  const std::int64_t scale = digits.ends_with('k') ? kKiB : 1;
  if (scale > 1) digits.pop_back();
  std::int64_t number = 0;
  const auto [end, status] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (status == std::errc::result_out_of_range || __builtin_mul_overflow(number, scale, &number)) {
    throw UsageError(fmt::format("{} {} overflows a 64-bit size. Give a smaller number.", option, text));
  }
  if (status != std::errc{} || *end != '\0')
    throw UsageError(fmt::format("{} needs a whole number, but got '{}'.", option, text));
  return number;
}

double parse_real(std::string_view option, std::string_view text) {
  const std::string_view digits = trim(text);
  double number = 0;
  const auto [end, status] = std::from_chars(digits.begin(), digits.end(), number);
  if (status != std::errc{} || end != digits.end())
    throw UsageError(fmt::format("{} needs a number, but got '{}'.", option, text));
  return number;
}

void Parser::option(const std::string& name, const std::string& placeholder, std::string& value,
                    const std::string& help) {
  option(name, placeholder, [&value](const std::string& text) { value = text; }, help);
}

void Parser::option(const std::string& name, const std::string& placeholder, std::optional<std::string>& value,
                    const std::string& help) {
  option(name, placeholder, [&value](const std::string& text) { value = text; }, help);
}

void Parser::option(const std::string& name, std::int64_t& value, const std::string& help) {
  option(name, "N", [name, &value](const std::string& text) { value = parse_integer(name, text); }, help);
}

void Parser::option(const std::string& name, std::optional<std::int64_t>& value, const std::string& help) {
  option(name, "N", [name, &value](const std::string& text) { value = parse_integer(name, text); }, help);
}

void Parser::output_option(const std::string& name, const std::string& placeholder,
                           const std::function<void(const std::string&)>& read, const std::string& help) {
  const auto checked = [name, read](const std::string& file) {
    if (file.empty() || file.starts_with("--")) throw UsageError(name + " needs the name of the file to write.");
    read(file);
  };
  option(name, placeholder, checked, help);
}

void declare_forward_options(Parser& parser, Options& options) {
  parser.option("--batch", options.batch, "Samples per micro-batch (default 1)");
  parser.option("--seq", options.seq, "Tokens per sample");
  parser.option(
      "--input", "SHAPE", [&options](const std::string& text) { options.input = parse_shape(text); },
      "One sample's shape, such as 3x224x224");
  parser.option("--precision", "NAME", options.precision,
                join(precision_names(), ", ") + " (default: the model's own)");
  parser.option("--case", "CASE", options.gradient_case,
                "What is differentiated: " + join(case_names(), ", ") + ", or flags joined by +");
  parser.repeated_option(
      "--freeze", "PATTERNS",
      [&options](const std::string& text) { std::ranges::copy(split(text, ','), std::back_inserter(options.freeze)); },
      "Freeze the parameters or modules with these names, such as 'layer1,*.bias'");
  parser.flag("--strict", options.strict, "Refuse parameters that a case cannot class");
  parser.flag("--norm-eval", options.norm_eval, "Keep normalization layers in eval mode");
  parser.flag("--lean", options.lean, "Keep for backward only what the wanted gradients need");
  parser.flag("--checkpoint", options.checkpoint, "Recompute the model's repeated blocks in backward");
  parser.option("--checkpoint-blocks", options.checkpoint_blocks, "The same for only the first N blocks");
  parser.option("--lora", options.lora, "Train LoRA adapters of this rank, and freeze the rest");
}

void declare_model_options(Parser& parser, Options& options) {
  declare_forward_options(parser, options);
  parser.option("--optimizer", "NAME", options.optimizer,
                join(optimizer_names(), ", ") + "; add -fused or -looped (default adamw)");
  parser.flag("--step-in-backward", options.step_in_backward, "Update each parameter as soon as its gradient is ready");
  parser.option("--accumulate", options.accumulate, "Micro-batches per update (default 1)");
  parser.flag("--inference", options.inference, "Forward only, in eval mode, without gradients");
}

void declare_job_options(Parser& parser, Job& job) {
  parser.option("--world-size", job.world_size, "GPUs in the job, of which one is predicted (default 1)");
  parser.option("--rank", job.rank, "Which of them (default 0)");
  parser.option("--gpus-per-node", job.gpus_per_node, "GPUs in each node (default 8)");
  parser.option("--network-gbps", job.network_gbps, "Gigabits a second between nodes, for each GPU (default 200)");
}

void declare_parallel_options(Parser& parser, Options& options) {
  declare_job_options(parser, options.job);
  parser.option("--parallel", "ddp|fsdp|tp", options.parallel, "How the model is spread over them (default ddp)");
}

void declare_gpu_options(Parser& parser, std::string& gpu, std::string& memory, std::optional<std::string>& allocator) {
  parser.option("--gpu", "NAME", gpu,
                fmt::format("A name from 'dryfit gpus', or your own FILE.json (default {})", kDefaultGpu));
  parser.option("--memory", "SIZE", memory, "The usable memory, such as 24GiB, or unlimited (default: the card's)");
  parser.option("--allocator", "SETTINGS", allocator, "Allocator settings (default: those of PYTORCH_ALLOC_CONF)");
}

}  // namespace dryfit::cli
