#include "search/evaluator.h"

#include "base/text.h"

namespace dryfit {

Evaluator::Outcome& Evaluator::outcome_of(const Options& options, std::int64_t micro_batches) {
  micro_batches = std::min(micro_batches, options.accumulate);
  const auto known = std::ranges::find_if(
      outcomes_, [&](const Outcome& each) { return each.micro_batches == micro_batches && each.options == options; });
  return known != outcomes_.end() ? *known : outcomes_.emplace_back(Outcome{options, micro_batches});
}

// Only a refusal's text is kept, because a Python error holds on to its model. So throwing one takes another run.
const Trial& Evaluator::evaluate(const Options& options, std::int64_t micro_batches) {
  Outcome& outcome = outcome_of(options, micro_batches);
  if (outcome.trial) return *outcome.trial;
  Options shortened = options;
  shortened.accumulate = outcome.micro_batches;
  ++runs_;
  Trial& trial = outcome.trial.emplace(run(shortened));
  trial.options = options;
  trial.micro_batches = outcome.micro_batches;
  if (options.checkpoint_blocks && trial.facts.blocks > 0)
    trial.options.checkpoint_blocks = std::min(*options.checkpoint_blocks, trial.facts.blocks);
  return trial;
}

const Trial* Evaluator::attempt(const Options& options, std::int64_t micro_batches) {
  Outcome& outcome = outcome_of(options, micro_batches);
  try {
    if (outcome.refusal.empty()) return &evaluate(options, micro_batches);
  } catch (const Error& error) {
    if (!is_refusal(error)) throw;
    outcome.refusal = first_line(error.what());
  }
  refusal_ = outcome.refusal;
  return nullptr;
}

void Evaluator::carry_over_failure(const Options& options, std::int64_t micro_batches, const Trial& given) {
  Outcome& outcome = outcome_of(options, micro_batches);
  const std::int64_t limit = given.limit_bytes();
  const auto is_telling = [&](const Outcome& other) {
    if (!other.trial || other.trial->fits() || other.micro_batches != outcome.micro_batches) return false;
    Options moved = options;
    moved.gpu = other.options.gpu;
    const Estimate& estimate = other.trial->estimate;
    return other.options == moved && estimate.memory.peak_allocated_bytes >= limit + (limit / 50) &&
           estimate.recording->gpu.architecture() == given.estimate.recording->gpu.architecture();
  };
  const auto other = std::ranges::find_if(outcomes_, is_telling);
  if (outcome.trial || other == outcomes_.end()) return;
  outcome.trial = other->trial;
  outcome.trial->options.gpu = options.gpu;
  MemorySummary& memory = outcome.trial->estimate.memory;
  memory.context_bytes = given.estimate.memory.context_bytes;
  memory.communication_bytes = given.estimate.memory.communication_bytes;
  memory.limit_bytes = limit;
  memory.needed_bytes = memory.peak_reserved_bytes + memory.context_bytes;
  memory.spare_bytes = limit - memory.needed_bytes;
}

}  // namespace dryfit
