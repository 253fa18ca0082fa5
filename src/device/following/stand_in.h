#pragma once

#include <functional>

#include "device/following/script.h"

namespace dryfit::device {

inline constexpr const char* kStandInName = "SkippedBackward";

/// What a skipped call tells the one who skipped it.
struct StandInListener {
  virtual ~StandInListener() = default;
  /// Its backward pass was not the one that had been learned.
  virtual void note_surprise(const steps::CallKey& key) = 0;
};

/// Plays a call's Script in its place, and returns its results. One autograd node stands for all of the call's, and
/// plays the backward pass. The blocks that autocast would cache are added to `casts`.
std::vector<at::Tensor> stand_in_for(ModelCall call, const steps::Repeats::Choice& choice,
                                     std::vector<c10::Storage>& casts, const std::weak_ptr<StandInListener>& listener);

}  // namespace dryfit::device
