#pragma once

#include <functional>
#include <vector>

#include "device/dispatch/operation.h"
#include "device/memory/storage.h"

// Models branch on masks, positions and counts, so small tensors whose inputs are known are really computed, on the
// host. Large ones keep a recipe, and are computed if something reads them.
namespace dryfit::device {

// Integers must hold the token masks of a large batch. Floats steer code only as boxes, schedules and scales.
inline constexpr std::int64_t kMostIntegers = std::int64_t{1} << 22;
inline constexpr std::int64_t kMostFloats = 1024;

/// Whether a virtual tensor covers all of its storage.
bool fills_storage(const at::Tensor& tensor);

/// Of a virtual or a host tensor. It computes nothing, so for a tensor with a recipe it is only a promise.
Contents contents_of(const at::Tensor& tensor);
/// The same after following any recipe, which can fail.
Contents computed_contents_of(const at::Tensor& tensor);
/// Whether the real values are at hand without computing anything, so that a check of them is cheap.
bool is_known_now(const at::Tensor& tensor);

/// Whether the values are real or representative, so that a shape may be taken from them.
inline bool has_usable_values(const at::Tensor& tensor) { return contents_of(tensor) <= Contents::typical; }

/// The tensor's values on the host, computed if need be, or guesses where it has none. For reading only.
at::Tensor values_of(const at::Tensor& tensor);

/// A host tensor that a CPU kernel may freely use and change in place of `tensor`.
at::Tensor host_copy(const at::Tensor& tensor);

/// Stores `values` as those of `tensor`, if it is small enough to be computed at once.
void set_values(const at::Tensor& tensor, const std::function<at::Tensor()>& values, Contents contents);
/// Gives `to`, of any size, the values that `from` has now. They count as no better than `contents`.
void copy_values(const at::Tensor& to, const at::Tensor& from, Contents contents = Contents::known);
void forget_values(const at::Tensor& tensor, std::optional<double> guess);
void forget_values(VirtualStorage& storage, std::optional<double> guess);

/// The arguments for running the operation on the host, with each virtual tensor replaced by `convert(tensor)`.
std::vector<c10::IValue> host_arguments(const Invocation& invocation,
                                        const std::function<at::Tensor(const at::Tensor&)>& convert);

/// Gives the results and written arguments of a finished call their values, or marks them unknown.
void propagate_values(const Invocation& invocation);

/// The same for their bounds alone, where a rule has given them their values.
void propagate_bounds(const Invocation& invocation);

/// Reports that a shape was taken from values with these contents, if they were assumed and nothing bounds it.
void note_shape_from(Contents contents);

}  // namespace dryfit::device
