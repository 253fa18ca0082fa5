#pragma once

#include <functional>
#include <map>
#include <optional>

#include "dryfit/summary.h"

namespace dryfit {

/// All that a search uses of a run.
struct Need {
  explicit Need(const Estimate& estimate);

  bool fits;
  std::int64_t tensor_bytes;  ///< What it would need if the allocator wasted nothing.
  std::int64_t needed_bytes;
  std::int64_t limit_bytes;
};

/// Finds a size that fits while the next one up does not, by running as few sizes as it can.
///
/// 1. It keeps a bracket, the largest size known to fit and the smallest known to fail, until the two are neighbours.
/// 2. Memory is about linear in the size, so it aims where the line through the last run meets the limit.
/// 3. Fragmentation makes that aim poor near the limit, so every move has a least length.
/// 4. It bisects instead if there is no line, the aim is outside the bracket, or three runs in a row fell on one side.
/// 5. While no size has failed, it limits how far one move may go.
class SizeSearch {
 public:
  /// No value: the model refuses that size.
  using Run = std::function<std::optional<Need>(std::int64_t size)>;

  SizeSearch(Run run, std::int64_t least, std::int64_t most)
      : run_(std::move(run)), least_(least), most_(most), fitting_(least - 1), failing_(most + 1) {}

  /// Takes in a run that has been made already.
  void add(std::int64_t size, std::optional<Need> trial);
  /// Runs a size, unless it is already known on which side it lies.
  void try_size(std::int64_t size);
  /// The size that fits, or `least` - 1 if none does.
  std::int64_t finish();

 private:
  [[nodiscard]] std::optional<double> bytes_per_size() const;
  [[nodiscard]] bool is_bracketed() const { return fitting_ >= least_ && failing_ <= most_; }
  [[nodiscard]] double least_move() const;
  [[nodiscard]] std::optional<double> aim() const;
  [[nodiscard]] std::int64_t next_size() const;

  Run run_;
  std::int64_t least_;
  std::int64_t most_;
  std::int64_t fitting_;
  std::int64_t failing_;
  std::map<std::int64_t, Need> trials_;
  std::int64_t last_ = 0;
  int streak_ = 0;  ///< Runs in a row on the same side.
  bool last_fitted_ = false;
};

}  // namespace dryfit
