#pragma once

#include <functional>
#include <vector>

#include "device/dispatch/operation.h"

namespace dryfit::device {

/// The results of an operation without a shape rule of its own, as tensors that cost nothing. In order of preference:
/// the shape function that CUDA's kernel itself runs, the Meta kernel, or the CPU kernel on small host copies.
std::vector<c10::IValue> shapes_from_torch(const Invocation& invocation);

/// True while `shapes_from_torch` runs a structured kernel's first half, whose out= second half must do nothing.
bool skipping_out_kernels();

ResultModel model_of(const c10::IValue& result);

/// While one lives, ATen calls skip autograd, autocast and Python's modes, and are not recorded.
class PlainDispatch {
 public:
  PlainDispatch();
  PlainDispatch(const PlainDispatch&) = delete;
  PlainDispatch& operator=(const PlainDispatch&) = delete;
  ~PlainDispatch();
  static bool active();

 private:
  struct Guards;
  std::unique_ptr<Guards> guards_;
};

}  // namespace dryfit::device
