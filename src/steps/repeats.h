#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "steps/size_rules.h"

// Which calls of a model, or of an optimizer, repeat an earlier one and may be skipped.
namespace dryfit::steps {

constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15;
  return hash ^ (hash >> 29);
}

/// Who calls what, which is quick to tell.
struct Caller {
  std::uint64_t owner = 0;  ///< The model or the optimizer.
  std::uint64_t place = 0;  ///< The lines that are running.
  bool has_gradients = false;
};

/// All that a call's work may depend on.
struct CallKey {
  Caller caller;
  std::uint64_t kind = 0;             ///< The layers, their flags, which weights train, the arguments' types.
  Sizes sizes;                        ///< Of the arguments.
  std::vector<std::int64_t> numbers;  ///< Among arguments and attributes. Trying shows which of them matter.
};

/// What a call did when it ran.
struct Learned {
  virtual ~Learned() = default;

  std::uint64_t digest = 0;  ///< Equal for calls that did the same.
  Sizes result_sizes;
  std::int64_t rise_bytes = 0;  ///< The most that it adds to what is allocated.
  std::int64_t operations = 0;
  double seconds = 0;
  bool can_be_resized = true;
};

enum class Action : std::uint8_t {
  learn,   ///< Run it, and note what it does.
  skip,    ///< Play what an earlier one did.
  run,     ///< Only run it.
  descend  ///< Run it, but the modules that it calls may be skipped.
};

/// Why a call that ran cannot stand for others.
struct Flaw {
  bool in_backward = false;
  bool allows_descent = true;
};

class Repeats {
 public:
  struct Choice {
    Action action = Action::learn;
    std::shared_ptr<const Learned> learned;
    std::optional<Sizes> result_sizes;  ///< Where `learned` is that of a larger call.
    double time_factor = 1;
    bool is_new = false;  ///< No call like it has run.
  };

  explicit Repeats(bool is_alone) : is_alone_(is_alone) {}

  /// What is settled for this caller whatever its arguments, if anything is.
  [[nodiscard]] std::optional<Action> settled(const Caller& caller) const;
  /// A larger call stands in only if it adds no more than `room_bytes`.
  Choice choose(const CallKey& key, std::int64_t room_bytes);
  void learn(const CallKey& key, std::shared_ptr<const Learned> learned);
  void reject(const CallKey& key, const Flaw& flaw);
  /// The next calls of this kind will run.
  void distrust(const CallKey& key) { kinds_.erase(id_of(key)); }

  /// At widening intervals, or when asked to, each kind of call runs again to show if it has changed.
  void end_step(bool is_check_wanted);
  /// The last step in which the sizes of a call were new.
  [[nodiscard]] std::int64_t last_new_sizes() const { return last_new_sizes_; }

 private:
  struct Entry {
    Sizes sizes;
    std::uint64_t numbers = 0;
    std::shared_ptr<const Learned> learned;
    int agreeing_runs = 0;
  };
  struct Sighting {
    std::vector<std::int64_t> numbers;
    std::uint64_t digest = 0;
  };
  struct Kind {
    std::unordered_map<std::uint64_t, Entry> entries;
    std::unordered_map<std::uint64_t, Sighting> last_by_sizes;
    std::vector<std::uint8_t> harmless_changes;  ///< For each number: how often in a row it changed nothing.
    std::optional<SizeRules> size_rules;
    int surprises = 0;
    bool is_proven = false;  ///< Its calls repeat, so one run of new sizes will do.
    std::int64_t uses = 0;
    std::int64_t next_check_use = 64;
    std::int64_t checked_step = 0;
  };
  struct Record {
    int flaws_in_a_row = 0;
    std::optional<Action> settled;
  };
  struct Owner {
    std::int64_t flawed_step = -2;
    std::optional<Action> settled_with_gradients;
  };

  static std::uint64_t id_of(const Caller& caller);
  static std::uint64_t id_of(const CallKey& key) { return mix(id_of(key.caller), key.kind); }
  static std::uint64_t numbers_of(const Kind& kind, const CallKey& key);
  static bool is_trusted(const Kind& kind, const Entry& entry);
  static void find_harmless_numbers(Kind& kind, const CallKey& key, std::uint64_t digest);
  static Choice resize(Kind& kind, const CallKey& key, std::int64_t room_bytes);
  [[nodiscard]] bool was_just_flawed(const Caller& caller) const;
  [[nodiscard]] bool must_run(const Kind& kind, const Caller& caller) const;

  bool is_alone_;
  std::unordered_map<std::uint64_t, Kind> kinds_;
  std::unordered_map<std::uint64_t, Record> callers_;
  std::unordered_map<std::uint64_t, Owner> owners_;
  std::int64_t steps_ = 0;
  std::int64_t check_step_ = 0;
  std::int64_t last_new_sizes_ = 0;
  std::int64_t operations_on_new_sizes_ = 0;
  std::int64_t operations_kept_ = 0;
};

}  // namespace dryfit::steps
