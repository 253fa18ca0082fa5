#pragma once

#include <cstdint>

#include "core/timing/card_rates.h"
#include "dryfit/internal/clock.h"

namespace dryfit {

/// Times the operations of one Recording on its GPU.
class KernelTimer {
 public:
  KernelTimer(const Recording& recording, const TimeConstants& constants)
      : recording_(recording), constants_(constants), rates_(recording.gpu, constants_) {}

  [[nodiscard]] KernelTime time(const Signature& signature) const;
  [[nodiscard]] const TimeConstants& constants() const { return constants_; }
  [[nodiscard]] const CardRates& rates() const { return rates_; }

 private:
  [[nodiscard]] KernelTime device_time(const Signature& signature) const;
  [[nodiscard]] KernelTime matmul(const Work& work) const;
  [[nodiscard]] KernelTime convolution(const Signature& signature) const;
  [[nodiscard]] KernelTime depthwise_convolution(const Work& work) const;
  [[nodiscard]] KernelTime attention(const Work& work) const;
  [[nodiscard]] KernelTime recurrent(const Work& work) const;
  [[nodiscard]] KernelTime normalization(const Signature& signature) const;
  /// A kernel that streams its tensors, at a share of the usual bandwidth, unless its `cycles` take longer.
  [[nodiscard]] KernelTime streaming(const Work& work, double share, double cycles = 0) const;

  [[nodiscard]] double product_seconds(const MatrixShape& shape, const Work& work) const;
  [[nodiscard]] bool arithmetic_is_checked(const Work& work) const;
  [[nodiscard]] double elements(Index tensor) const;
  [[nodiscard]] double most_elements(const Signature& signature) const;

  const Recording& recording_;
  TimeConstants constants_;
  CardRates rates_;
};

/// The share of attention's scores that its kernel computes: a causal one skips the tiles above the diagonal.
double computed_share(const Work& work);

}  // namespace dryfit
