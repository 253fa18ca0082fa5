#include "device/following/coaster.h"

#include <torch/csrc/autograd/variable.h>

#include "device/session.h"

namespace dryfit::device {

void Coaster::note(std::uint64_t event) {
  constexpr std::size_t kLongestStep = 1 << 16;
  if (position_ >= usual_.size() || usual_[position_] != event) {
    wake();
    usual_.resize(std::min(position_, kLongestStep));
    usual_.push_back(event);
  }
  ++position_;
}

void Coaster::check_request(Device& device, std::int64_t bytes, std::int64_t peak_bytes) {
  if (!is_coasting_) return;
  CachingAllocator& allocator = device.allocator();
  const bool is_below_peak = allocator.stats().allocated_bytes.all.current + bytes < peak_bytes;
  if (!is_below_peak || !allocator.has_cached(bytes, Streams::current(device.card()))) wake();
}

void Coaster::end_step(std::int64_t requested_bytes, std::int64_t reserved_bytes) {
  constexpr std::int64_t kLikeSteps = 16;
  constexpr std::size_t kFewestMoves = 400;
  const bool has_grown = bytes_at_end_ && bytes_at_end_ != std::pair(requested_bytes, reserved_bytes);
  if (has_grown || position_ != usual_.size()) wake();
  if (has_differed_ || !bytes_at_end_) bytes_at_end_ = {requested_bytes, reserved_bytes};
  usual_.resize(std::min(usual_.size(), std::exchange(position_, 0)));
  like_steps_ = std::exchange(has_differed_, false) ? 0 : like_steps_ + 1;
  std::erase_if(put_off_, [](const auto& play) { return play.expired(); });
  if (std::exchange(moves_, 0) < kFewestMoves || is_coasting_ || like_steps_ < kLikeSteps) return;
  is_coasting_ = true;
  bytes_at_end_.reset();
}

void Coaster::wake() {
  has_differed_ = true;
  if (!std::exchange(is_coasting_, false)) return;
  parked_.clear();
  for (const auto& weak : std::exchange(put_off_, {})) {
    if (const PutOff play = weak.lock()) (*play)();
  }
}

void Coaster::park_gradient(const at::Tensor& weight) {
  at::Tensor& gradient = weight.mutable_grad();
  const bool has_views = gradient.defined() && gradient.has_storage() && gradient.storage().use_count() > 1;
  if (has_views || !torch::autograd::impl::is_tensor_stealable(gradient)) wake();  // The script keeps it.
  if (is_coasting_) parked_[weight.unsafeGetTensorImpl()] = gradient;
  gradient.reset();
}

bool Coaster::restore_gradients(const Script& script, const std::vector<at::Tensor>& weights) {
  const auto is_at_hand = [&](const Script::Gradient& each) {
    const auto found = parked_.find(weights[each.weight].unsafeGetTensorImpl());
    return (found != parked_.end() && found->second.defined()) || weights[each.weight].grad().defined();
  };
  if (!std::ranges::all_of(script.gradients, is_at_hand)) return false;
  for (const Script::Gradient& each : script.gradients) {
    at::Tensor& gradient = weights[each.weight].mutable_grad();
    if (!gradient.defined()) gradient = std::move(parked_[weights[each.weight].unsafeGetTensorImpl()]);
  }
  return true;
}

}  // namespace dryfit::device
