#include "steps/step_counter.h"

#include <algorithm>

namespace dryfit::steps {

void StepCounter::drop_optimizer(Id optimizer) {
  turns_.erase(optimizer);
  // One that replaces another does not take turns with it.
  if (in_last_step_.contains(optimizer)) in_last_step_.clear();
}

std::int64_t StepCounter::would_begin(Updater updater, bool is_in_backward) const {
  if (done_ == 0 || is_in_backward) return done_ + 1;
  const bool takes_its_turn = updater && !in_last_step_.empty() && !in_last_step_.contains(*updater);
  return takes_its_turn || !had_backward_ ? done_ : done_ + 1;
}

bool StepCounter::end_step(Updater updater) {
  const bool extends_last = would_begin(updater, /*is_in_backward=*/false) == done_;
  if (!extends_last) {
    in_last_step_.clear();
    ++done_;
  }
  if (updater) in_last_step_.insert(*updater);
  had_backward_ = false;
  return extends_last;
}

std::vector<StepCounter::Id> StepCounter::behind(std::int64_t turns,
                                                 const std::map<Id, std::vector<Id>>& parameters) const {
  std::set<Id> served;
  for (const auto& [optimizer, trained] : parameters) {
    if (turns_.at(optimizer) >= turns) served.insert(trained.begin(), trained.end());
  }
  std::vector<Id> found;
  for (const auto& [optimizer, trained] : parameters) {
    if (!std::ranges::all_of(trained, [&](Id each) { return served.contains(each); })) found.push_back(optimizer);
  }
  return found;
}

}  // namespace dryfit::steps
