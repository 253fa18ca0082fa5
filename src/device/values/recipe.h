#pragma once

#include <functional>
#include <span>
#include <vector>

#include "device/dispatch/operation.h"
#include "device/memory/storage.h"
#include "dryfit/units.h"

// A tensor that is too large to compute at once keeps its recipe: the operation that made it, and that operation's
// inputs as they were then. It is computed on the host if something reads it.
namespace dryfit::device {

/// The most that one read may cost, in bytes read and written. Four FLOPs count as a byte.
inline constexpr double kReadBudget = 4.0 * kGiB;
inline constexpr std::int64_t kLargestKnownBytes = kGiB;

/// A parameter, or anything that is being differentiated. No recipe holds one, so no model is ever run on the host.
bool is_weight(const at::Tensor& tensor);

struct Ingredient {
  at::Tensor tensor;  ///< Virtual or on the host. The recipe does not hold it, and later changes to it do not matter.
  bool is_written = false;
  bool is_read = true;
};

/// Given the ingredients on the host, it changes the written ones and returns the results.
using HostStep = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

/// Gives `results` and the written ingredients their recipe. Every ingredient must have values or a recipe. Returns
/// false, and changes nothing, if one is a weight or the budget would not do.
bool defer(std::span<const Ingredient> ingredients, std::span<const at::Tensor> results, const Work& work,
           HostStep step);

/// The same for a finished call of an operation.
bool defer_call(const Invocation& invocation);

/// Follows the storage's recipe. The result is null if that fails or is over the budget, and must not be written to.
c10::Storage follow_recipe(const VirtualStorage& storage);

}  // namespace dryfit::device
