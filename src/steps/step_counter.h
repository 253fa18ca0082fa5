#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

namespace dryfit::steps {

/// Finds the steps of a training loop in its backward passes and updates, on any device. A step ends with an update.
/// Optimizers that take turns, as a GAN's do, share one.
class StepCounter {
 public:
  /// An optimizer or a parameter, by any number that no other has while it lives.
  using Id = std::int64_t;
  /// No value stands for an update that is written by hand.
  using Updater = std::optional<Id>;

  void add_optimizer(Id optimizer) { turns_[optimizer] = 0; }
  void drop_optimizer(Id optimizer);
  void note_backward() { had_backward_ = true; }
  void note_turn(Id optimizer) { ++turns_[optimizer]; }

  /// The number of the step that this update would belong to.
  [[nodiscard]] std::int64_t would_begin(Updater updater, bool is_in_backward) const;
  /// Returns true if the update only extends the step that has just ended.
  bool end_step(Updater updater);
  /// The optimizers that have had fewer turns than this, and train a parameter that none of the others does.
  [[nodiscard]] std::vector<Id> behind(std::int64_t turns, const std::map<Id, std::vector<Id>>& parameters) const;

  [[nodiscard]] std::int64_t done() const { return done_; }

 private:
  std::map<Id, std::int64_t> turns_;
  std::set<Id> in_last_step_;
  std::int64_t done_ = 0;
  bool had_backward_ = false;
};

}  // namespace dryfit::steps
