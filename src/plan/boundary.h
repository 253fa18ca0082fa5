#pragma once

#include "core/analysis/size_search.h"
#include "plan/trial.h"

namespace dryfit {

/// A SizeSearch over a workload, which keeps its runs.
class BoundarySearch {
 public:
  /// No value: the model refuses that size.
  using Run = std::function<std::optional<Trial>(std::int64_t size)>;

  BoundarySearch(Run run, std::int64_t least, std::int64_t most)
      : search_([this, run = std::move(run)](std::int64_t size) { return keep(size, run(size)); }, least, most) {}
  BoundarySearch(const BoundarySearch&) = delete;
  BoundarySearch& operator=(const BoundarySearch&) = delete;

  void add(std::int64_t size, std::optional<Trial> trial) { search_.add(size, keep(size, std::move(trial))); }
  void try_size(std::int64_t size) { search_.try_size(size); }
  std::int64_t finish() { return search_.finish(); }

  /// Null if that size was refused, or was not run.
  [[nodiscard]] const Trial* trial_at(std::int64_t size) const {
    const auto found = trials_.find(size);
    return found == trials_.end() ? nullptr : &found->second;
  }

 private:
  std::optional<Need> keep(std::int64_t size, std::optional<Trial> trial) {
    if (!trial) return std::nullopt;
    return Need(trials_.insert_or_assign(size, std::move(*trial)).first->second.estimate);
  }

  std::map<std::int64_t, Trial> trials_;
  SizeSearch search_;
};

}  // namespace dryfit
