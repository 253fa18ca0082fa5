#include "search/size_search.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "dryfit/units.h"

namespace dryfit {
namespace {

// What a run reserved can include cached memory that it could do without, so its tensors plus the usual waste are the
// better guide. Only where the tensors fit and the run still failed is the waste itself what matters.
double likely_need(const Trial& trial) {
  constexpr double kUsualWaste = 0.03;
  const auto reserved = static_cast<double>(trial.estimate.memory.needed_bytes + trial.estimate.memory.projected_bytes);
  if (!trial.fits() && trial.tensor_bytes() <= trial.limit_bytes()) return reserved;
  return std::min(static_cast<double>(trial.tensor_bytes()) * (1 + kUsualWaste), reserved);
}

}  // namespace

void SizeSearch::add(std::int64_t size, const Trial* trial) {
  const bool fits = trial != nullptr && trial->fits();
  streak_ = fits == last_fitted_ ? streak_ + 1 : 1;
  last_fitted_ = fits;
  last_ = size;
  (fits ? fitting_ : failing_) = size;
  if (trial != nullptr) trials_[size] = trial;
}

void SizeSearch::try_size(std::int64_t size) {
  if (fitting_ < size && size < failing_) add(size, probe_(size));
}

std::int64_t SizeSearch::finish() {
  while (failing_ - fitting_ > 1) try_size(std::clamp(next_size(), fitting_ + 1, failing_ - 1));
  return fitting_;
}

// The slope runs from the last run to its nearest neighbour, because the peak moves from the optimizer to backward as
// sizes grow.
std::optional<double> SizeSearch::bytes_per_size() const {
  const auto last = trials_.find(last_);
  if (last == trials_.end() || trials_.size() < 2) return std::nullopt;
  auto other = last == trials_.begin() ? std::next(last) : std::prev(last);
  if (const auto above = std::next(last);
      above != trials_.end() && above->first - last_ < std::abs(last_ - other->first)) {
    other = above;
  }
  const double slope = static_cast<double>(last->second->tensor_bytes() - other->second->tensor_bytes()) /
                       static_cast<double>(last_ - other->first);
  return slope > 0 ? std::optional(slope) : std::nullopt;
}

// A move is at least a quarter of the bracket. Before there is a bracket, it is a small share of the size, which
// doubles with each run on the same side.
double SizeSearch::least_move() const {
  if (is_bracketed()) return static_cast<double>(ceil_div(failing_ - fitting_, 4));
  return std::ldexp(static_cast<double>(ceil_div(last_ + 1, 256)), std::clamp(streak_ - 1, 0, 40));
}

std::optional<double> SizeSearch::aim() const {
  const std::optional<double> slope = bytes_per_size();
  if (!slope) return std::nullopt;
  const Trial& last = *trials_.at(last_);
  const double move = std::floor((static_cast<double>(last.limit_bytes()) - likely_need(last)) / *slope);
  return static_cast<double>(last_) + (last.fits() ? std::max(move, least_move()) : std::min(move, -least_move()));
}

std::int64_t SizeSearch::next_size() const {
  if (steering_ == Steering::bisect) return std::midpoint(failing_, fitting_);
  constexpr double kGrowth = 16;  // The factor of a move without aim. An aimed move may be that much longer again.
  const std::int64_t middle = std::midpoint(fitting_, failing_);
  const double blind = std::min(kGrowth * std::max(static_cast<double>(fitting_), 1.0), static_cast<double>(most_));
  const std::optional<double> size = aim();
  if (!size) return failing_ <= most_ ? middle : static_cast<std::int64_t>(blind);
  if (!is_bracketed()) return static_cast<std::int64_t>(std::clamp(*size, 0.0, kGrowth * blind));
  const bool is_inside = static_cast<double>(fitting_) <= *size && *size <= static_cast<double>(failing_);
  return is_inside && streak_ < 3 ? static_cast<std::int64_t>(*size) : middle;
}

}  // namespace dryfit
