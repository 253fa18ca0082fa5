#include <map>

#include "core/analysis/analysis.h"

namespace dryfit {

std::string describe_missing_master_weights(const Recording& recording) {
  constexpr std::int64_t kNegligibleShare = 20;  // Step counts, scales and norms are often fp32 beside bf16.
  if (recording.steps.empty() || recording.steady_step().end == 0) return "";
  std::map<Category, std::map<std::string_view, std::int64_t>> bytes;
  for (const LiveBlock& block : blocks_live_after(recording, recording.steady_step().end - 1)) {
    if (const Allocation& allocation = *block.allocation; allocation.tensor != kNone) {
      bytes[block.category][recording.tensors[allocation.tensor].dtype] += allocation.requested_bytes;
    }
  }
  auto& state = bytes[Category::optimizer];
  const std::int64_t narrow_state = state["bfloat16"] + state["uint8"];
  const std::int64_t wide = state["float32"] + bytes[Category::parameters]["float32"];
  if (narrow_state == 0 || bytes[Category::parameters]["bfloat16"] == 0 || wide > narrow_state / kNegligibleShare)
    return "";
  return std::string(state["bfloat16"] > state["uint8"] ? "The weights and the optimizer's state are all bf16"
                                                        : "The weights are bf16") +
         ": there are no fp32 master weights, so small updates are rounded away. Mixed precision keeps them, and needs "
         "more memory.";
}

}  // namespace dryfit
