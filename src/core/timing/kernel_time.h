#pragma once

#include <cstdint>

#include "core/timing/card_rates.h"

namespace dryfit {

enum class Bound : std::uint8_t { compute, memory, launches, transfers, communication };

/// What one operation costs when nothing holds it up.
struct KernelTime {
  double device_seconds = 0;   ///< Its kernels' work.
  double latency_seconds = 0;  ///< The GPU's gaps around its kernels.
  double host_seconds = 0;
  double most_seconds = 0;  ///< Where its FLOPs are unknown: its work if it were a matrix product.
  Bound bound = Bound::memory;
  bool checked = true;  ///< The measured steps spend time in kernels like it.
};

/// Times the operations of one Recording on its GPU.
class KernelTimer {
 public:
  KernelTimer(const Recording& recording, const TimeConstants& constants)
      : recording_(recording), constants_(constants), rates_(recording.gpu, constants) {}

  [[nodiscard]] KernelTime time(const Signature& signature) const;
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
