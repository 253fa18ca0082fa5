#pragma once

#include <cstdint>

#include "dryfit/recording.h"

// The FLOP formulas that the virtual GPU and the profiler share, beside MatrixShape::flops. A multiply-add counts as
// two. Each is for the forward pass: every gradient that backward computes takes as much again.
namespace dryfit::flops {

/// Every weight is used once at each of some `places`. Those of a convolution are the positions of all its samples, in
/// the output or, if it is transposed, in the input. Those of a recurrent layer are its tokens.
inline double shared_weights(std::int64_t places, double weights) { return 2 * static_cast<double>(places) * weights; }

/// The scores, then their product with the values. `heads` covers the batch too. As for attention written out, a causal
/// mask does not lower the count, and scores that a fused backward kernel computes again are not added.
inline double attention(std::int64_t heads, std::int64_t queries, std::int64_t keys, std::int64_t width,
                        std::int64_t value_width) {
  return MatrixShape{heads, queries, keys, width}.flops() + MatrixShape{heads, queries, value_width, keys}.flops();
}

}  // namespace dryfit::flops
