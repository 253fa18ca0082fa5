#pragma once

#include <functional>

#include "device/following/coaster.h"

namespace dryfit::device {

inline constexpr const char* kStandInName = "SkippedBackward";

/// What skipped calls share with the one who skips them.
struct Backstage {
  virtual ~Backstage() = default;
  /// A call's backward pass was not the one that had been learned.
  virtual void note_surprise(const steps::CallKey& key) = 0;

  Coaster coaster;
  bool is_playing = false;          ///< The requests that come now are a skipped call's own.
  std::vector<c10::Storage> casts;  ///< What autocast would have cached.
};

/// Plays a call's Script in its place, and returns its results. One autograd node stands for all of the call's, and
/// plays the backward pass.
std::vector<at::Tensor> stand_in_for(ModelCall call, const steps::Repeats::Choice& choice,
                                     const std::shared_ptr<Backstage>& backstage);

}  // namespace dryfit::device
