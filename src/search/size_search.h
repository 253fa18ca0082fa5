#pragma once

#include <functional>
#include <map>
#include <optional>

#include "search/evaluator.h"

namespace dryfit {

/// Finds a size that fits while the next one up does not, by running as few sizes as it can.
///
/// 1. It keeps a bracket, the largest size known to fit and the smallest known to fail, until the two are neighbours.
/// 2. Memory is about linear in the size, so it aims where the line through the last run meets the limit.
/// 3. Fragmentation makes that aim poor near the limit, so every move has a least length.
/// 4. It bisects instead if there is no line, the aim is outside the bracket, or three runs in a row fell on one side.
/// 5. While no size has failed, it limits how far one move may go.
class SizeSearch {
 public:
  /// Gives the trial at a size, or null if that size is refused.
  using Probe = std::function<const Trial*(std::int64_t size)>;
  /// Bisecting is for a size in which memory is far from linear.
  enum class Steering : std::uint8_t { aim, bisect };

  SizeSearch(Probe probe, std::int64_t least, std::int64_t most, Steering steering = Steering::aim)
      : probe_(std::move(probe)),
        steering_(steering),
        least_(least),
        most_(most),
        fitting_(least - 1),
        failing_(most + 1) {}

  /// Takes in a run that has been made already. It must outlive the search.
  void add(std::int64_t size, const Trial* trial);
  /// Runs a size, unless it is already known on which side it lies.
  void try_size(std::int64_t size);
  /// The size that fits, or `least` - 1 if none does.
  std::int64_t finish();
  /// Null if that size was refused, or was not run.
  [[nodiscard]] const Trial* trial_at(std::int64_t size) const {
    return trials_.contains(size) ? trials_.at(size) : nullptr;
  }

 private:
  [[nodiscard]] std::optional<double> bytes_per_size() const;
  [[nodiscard]] bool is_bracketed() const { return fitting_ >= least_ && failing_ <= most_; }
  [[nodiscard]] double least_move() const;
  [[nodiscard]] std::optional<double> aim() const;
  [[nodiscard]] std::int64_t next_size() const;

  Probe probe_;
  Steering steering_;
  std::int64_t least_;
  std::int64_t most_;
  std::int64_t fitting_;
  std::int64_t failing_;
  std::map<std::int64_t, const Trial*> trials_;
  std::int64_t last_ = 0;
  int streak_ = 0;  ///< Runs in a row on the same side.
  bool last_fitted_ = false;
};

}  // namespace dryfit
