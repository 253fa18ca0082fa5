#pragma once

#include <algorithm>
#include <deque>
#include <limits>

#include "dryfit/model_facts.h"
#include "dryfit/options.h"
#include "dryfit/summary.h"

namespace dryfit {

// From the second micro-batch on, the gradients already exist and the tensors repeat; only the allocator's layout can
// still drift. So a search runs two, and a finished plan more.
inline constexpr std::int64_t kMicroBatchesInSearch = 2;
inline constexpr std::int64_t kMicroBatchesInPlan = 4;
inline constexpr std::int64_t kAllMicroBatches = std::numeric_limits<std::int64_t>::max();

/// One run of a MODEL or a COMMAND on the virtual GPU.
struct Trial {
  Options options;
  ModelFacts facts;
  Estimate estimate;
  std::int64_t micro_batches = 1;  ///< How many were run in each step. It may be fewer than `options.accumulate`.

  [[nodiscard]] bool fits() const { return estimate.fits; }
  /// What it would need if the allocator wasted nothing.
  [[nodiscard]] std::int64_t tensor_bytes() const {
    return estimate.memory.peak_allocated_bytes + estimate.memory.context_bytes + estimate.memory.projected_bytes;
  }
  [[nodiscard]] std::int64_t limit_bytes() const { return estimate.memory.limit_bytes.value_or(0); }
  [[nodiscard]] bool trains_batch_norm() const {
    const auto is_batch_norm = [](const Signature& signature) { return signature.name.ends_with("batch_norm"); };
    return !options.norm_eval && std::ranges::any_of(estimate.recording->signatures, is_batch_norm);
  }
  /// The Python that carried out an option; empty if there is none.
  [[nodiscard]] std::string code_of(const std::string& option) const {
    return facts.code.contains(option) ? facts.code.at(option) : "";
  }
};

/// Turns options into a trial or a refusal, and remembers both. Every search is a strategy over one of these.
/// The trials live as long as it does.
class Evaluator {
 public:
  virtual ~Evaluator() = default;

  /// The name of the MODEL, or the COMMAND's words.
  virtual std::string title() = 0;

  /// Runs at most `micro_batches` in each step. A refusal is thrown, as the Error that it came as.
  const Trial& evaluate(const Options& options, std::int64_t micro_batches = kAllMicroBatches);
  /// The same, but a refusal gives null, and `refusal()` then says why.
  const Trial* attempt(const Options& options, std::int64_t micro_batches = kAllMicroBatches);
  [[nodiscard]] const std::string& refusal() const { return refusal_; }

  /// Cards of one architecture make the same tensors. If these options' tensors alone were far too large for the card
  /// of `given` on another such card, this carries that trial over, so that `evaluate` need not run them.
  void carry_over_failure(const Options& options, std::int64_t micro_batches, const Trial& given);

  /// How many runs have been made. Answers from memory do not count.
  [[nodiscard]] std::int64_t runs() const { return runs_; }

 private:
  struct Outcome {
    Options options;
    std::int64_t micro_batches;
    std::optional<Trial> trial;
    std::string refusal;
  };

  virtual Trial run(const Options& options) = 0;
  /// Whether an error of `run` concerns only those options. Any other ends the search.
  [[nodiscard]] virtual bool is_refusal(const Error& /*error*/) const { return true; }

  Outcome& outcome_of(const Options& options, std::int64_t micro_batches);

  std::deque<Outcome> outcomes_;
  std::string refusal_;
  std::int64_t runs_ = 0;
};

}  // namespace dryfit
