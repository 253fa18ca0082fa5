#pragma once

#include <deque>
#include <map>
#include <memory>
#include <span>

#include "device/following/lesson.h"
#include "device/following/stand_in.h"

namespace dryfit::device {

/// Skips the calls that repeat earlier ones, and learns from those that run. One call is open at a time.
class Skipper final : public Backstage, public std::enable_shared_from_this<Skipper> {
 public:
  struct Outcome {
    steps::Action action = steps::Action::run;
    std::vector<at::Tensor> results;  ///< Of one that was skipped,
    std::shared_ptr<void> form;       ///< and how to put them together.
  };

  explicit Skipper(std::shared_ptr<Chronicle> chronicle);

  /// What to do with the call, where that is known without looking at it.
  [[nodiscard]] std::optional<steps::Action> settled(const steps::Caller& caller) const;
  /// After Action::learn, one of the next two follows.
  /// A call that is skipped is moved from.
  Outcome begin_call(ModelCall& call);
  void end_call(const ModelCall& call, std::span<const at::Tensor> results, std::shared_ptr<void> form,
                std::uint64_t form_digest);
  /// The call has failed, or has changed Python's objects.
  void reject_call();

  /// A pass is plain if it frees its graph and gives gradients to all weights.
  void begin_backward(std::span<const at::Tensor> roots, bool is_plain);
  void end_backward(bool is_plain);
  /// Autocast empties its cache.
  void clear_casts();
  void end_step();
  /// Brings the card up to date, for one who is about to look at it.
  void wake();

  [[nodiscard]] std::int64_t last_new_sizes() const { return repeats_.last_new_sizes(); }
  /// Backward passes that differed from the learned one, and have not come again since.
  [[nodiscard]] bool has_missed_a_backward_pass() const { return !surprises_.empty(); }
  void note_surprise(const steps::CallKey& key) override;

 private:
  /// What a call learns of its inputs' values.
  enum class Reads : std::uint8_t { nothing, flags, numbers };

  void complete(ModelCall& call);
  Lesson* lesson_of(std::uint64_t node);
  void conclude_lingering();
  void conclude(const std::function<bool(Lesson&)>& is_over);

  std::shared_ptr<Chronicle> chronicle_;
  steps::Repeats repeats_;
  std::unique_ptr<Lesson> open_;
  std::int64_t numbers_read_before_ = 0;
  std::deque<std::unique_ptr<Lesson>> waiting_;    ///< For their backward passes, oldest first.
  std::deque<std::unique_ptr<Lesson>> lingering_;  ///< Until their graphs have gone.
  ska::flat_hash_set<const c10::TensorImpl*> leaves_;
  std::map<std::uint64_t, Reads> reads_;       ///< By place.
  std::map<std::uint64_t, bool> cast_owners_;  ///< Those that autocast has cached, and whether that was skipped.
  std::set<std::uint64_t> surprises_;          ///< By place.
};

}  // namespace dryfit::device
