#pragma once

#include <compare>
#include <string>

#include "dryfit/options.h"

namespace dryfit {

/// What the search for the cheapest set-up varies, apart from the card.
struct Arrangement {
  std::string parallel;  ///< Empty for one GPU.
  std::int64_t gpus = 1;
  std::int64_t micro_batch = 1;
  std::int64_t accumulate = 1;
  bool checkpoint = false;  ///< Whether the search adds it.

  auto operator<=>(const Arrangement&) const = default;

  [[nodiscard]] bool splits_tensors() const { return parallel == "tp"; }
  /// Among how many GPUs the weights and the optimizer's state are divided.
  [[nodiscard]] std::int64_t shards() const { return parallel == "ddp" ? 1 : gpus; }
  [[nodiscard]] std::int64_t replicas() const { return splits_tensors() ? 1 : gpus; }
  [[nodiscard]] std::int64_t batch() const { return micro_batch * accumulate * replicas(); }

  [[nodiscard]] Options applied_to(Options options) const {
    options.parallel = parallel;
    options.job.world_size = gpus;
    options.batch = micro_batch;
    options.accumulate = accumulate;
    options.checkpoint |= checkpoint;
    return options;
  }
};

}  // namespace dryfit
