#pragma once

#include "dryfit/version.h"

// How the CUDA side of each torch version behaves, where the versions differ. The oracle's tests check each line.
// What torch does on any device, such as autocast, needs no line here: that code really runs.
namespace dryfit::compat {

constexpr bool since(int minor) { return DRYFIT_TORCH_MINOR >= minor; }

/// Of two equal cached blocks, the allocator takes the one at the lower address, not the one in the older segment.
inline constexpr bool kAllocatorTiesByAddress = !since(13);

/// cuDNN's attention takes only a dropout that is a whole number of sixteenths.
inline constexpr bool kCudnnDropoutInSixteenths = since(12);
/// Efficient attention is passed over where a tensor starts at an unaligned address.
inline constexpr bool kEfficientAttentionChecksOffsets = since(13);
/// Efficient attention takes shared key and value heads, and every fused kernel takes a single one without enable_gqa.
inline constexpr bool kAttentionSharesHeads = since(14);
/// cuDNN's attention takes heads up to 256 wide on Blackwell too, but differentiates only two shapes of wide head.
inline constexpr bool kCudnnWideHeads = since(14);
/// On Blackwell, cuDNN's attention is passed over for a single query.
inline constexpr bool kNoCudnnDecodeOnBlackwell = since(14) && !since(15);

}  // namespace dryfit::compat
