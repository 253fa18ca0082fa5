#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "device/following/script.h"

namespace dryfit::device {

/// Once many steps in a row have made the same requests and left memory as they found it, more of them can change
/// nothing. A skipped call then takes only its results, and the gradients stay on the card from step to step. At the
/// first request that differs, what was put off is played, and the card is as it should be.
class Coaster {
 public:
  /// A call's forward tape, for as long as its backward pass has not come.
  using PutOff = std::shared_ptr<std::function<void()>>;

  [[nodiscard]] bool is_coasting() const { return is_coasting_; }
  /// The step goes on with a skipped call of this digest, or with a request for so many bytes.
  void note(std::uint64_t event);
  /// Wakes unless the cache can meet the request below the run's peak, so that coasting never adds to either.
  void check_request(Device& device, std::int64_t bytes, std::int64_t peak_bytes);
  void end_step(std::int64_t requested_bytes, std::int64_t reserved_bytes);
  /// Only calls with many blocks are worth it.
  void note_moves(std::size_t count) { moves_ += count; }
  void wake();

  void put_off(const PutOff& play) { put_off_.emplace_back(play); }
  /// Takes a weight's gradient from it, and keeps it.
  void park_gradient(const at::Tensor& weight);
  /// Gives the weights their gradients back. False if one is missing.
  bool restore_gradients(const Script& script, const std::vector<at::Tensor>& weights);

 private:
  bool is_coasting_ = false;
  std::vector<std::uint64_t> usual_;  ///< The last step.
  std::size_t position_ = 0;
  bool has_differed_ = false;
  std::size_t moves_ = 0;
  std::int64_t like_steps_ = 0;
  std::optional<std::pair<std::int64_t, std::int64_t>> bytes_at_end_;
  std::vector<std::weak_ptr<std::function<void()>>> put_off_;
  ska::flat_hash_map<const c10::TensorImpl*, at::Tensor> parked_;  ///< By weight.
};

}  // namespace dryfit::device
