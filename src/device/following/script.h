#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "device/following/tape.h"
#include "steps/repeats.h"

namespace dryfit::device {

/// A call of a model, an optimizer or the like, as the frontend sees it.
struct ModelCall {
  steps::CallKey key;
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> weights;  ///< All that can get a gradient by it.
  bool expects_backward = false;
  bool has_backward_hooks = false;
};

/// How to make a tensor like one that a call gave. It holds none of the GPU's memory.
struct TensorModel {
  /// No value for a tensor that is not a plain virtual one, or a wrapper that the frontend can make.
  static std::optional<TensorModel> of(const at::Tensor& tensor);

  /// On this storage, or on a new one if that is null. `sizes` are others than the learned ones, in the same layout.
  [[nodiscard]] at::Tensor make(c10::Storage storage, std::optional<c10::IntArrayRef> other_sizes = {}) const;
  [[nodiscard]] std::uint64_t digest() const;

  c10::ScalarType dtype = c10::kFloat;
  at::DimVector sizes;
  at::DimVector strides;
  std::int64_t offset = 0;
  Index card = 0;
  VirtualStorage like;
  bool fills_storage = false;
  std::function<at::Tensor(const at::Tensor&)> wrap;
  Slot slot = kNone;
};

/// All that is needed to skip a call, and its backward pass.
struct Script final : steps::Learned {
  struct Result {
    TensorModel model;
    std::optional<std::size_t> input;  ///< It is this very input.
    bool is_differentiable = false;
    bool gets_gradient = false;  ///< From outside the call.
    bool is_saved = false;       ///< The backward pass holds it.
    Move taken;                  ///< The move that takes its block.
  };
  struct Input {
    std::int64_t bytes = 0;
    bool gets_gradient = false;
    bool is_saved = false;
  };
  struct Gradient {
    std::size_t weight = 0;
    TensorModel model;
    bool replaces = false;  ///< It takes the place of one that was there.
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>>
        lasting_storage;  ///< It is a view of this, such as a bucket.
  };

  std::vector<Allocation> blocks;  ///< By slot.
  Tape forward;
  std::optional<Tape> backward;
  std::vector<Input> inputs;
  std::vector<Result> results;
  std::vector<Slot> casts;      ///< Autocast's cache holds them.
  std::vector<Slot> lingering;  ///< Its graph holds them even after the backward pass.
  std::vector<std::size_t> cleared_gradients;
  std::vector<Gradient> gradients;
  std::shared_ptr<void> form;  ///< The frontend's: how the results are put together.
};

}  // namespace dryfit::device
