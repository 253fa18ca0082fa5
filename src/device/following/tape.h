#pragma once

#include <c10/util/flat_hash_map.h>

#include <functional>
#include <vector>

#include "device/memory/storage.h"

// What a call asked of the allocator, in a form that can be played again.
namespace dryfit::device {

/// One of the blocks that a call's forward and backward work take, counted from 0.
using Slot = std::int32_t;

struct Move {
  enum class Kind : std::uint8_t {
    allocate,
    free,
    free_input,       ///< `slot` is the input's place among the call's.
    free_other,       ///< A block of `bytes` that the call did not make, such as its result's gradient.
    clear_gradients,  ///< The weights' gradients that the call drops are freed here.
    empty_cache
  };

  Kind kind = Kind::allocate;
  bool is_passing = false;  ///< Its block is both taken and freed on this tape.
  Slot slot = kNone;
  std::int64_t bytes = 0;
  Event event;
};

struct Tape {
  std::vector<Move> moves;
  std::vector<Index> channels;  ///< One for each meeting with other ranks.
  double device_seconds = 0;
  double host_seconds = 0;
  std::int64_t operations = 0;
  bool waits = false;  ///< The host waits for the GPU.
  bool communicates = false;
  mutable std::int64_t highest_start_bytes = 0;  ///< The most that was allocated when it began to play.
};

void mark_passing_blocks(Tape& tape, std::size_t slots);

/// Moves the clocks on, and the count of meetings with other ranks.
void pass_time_of(const Tape& tape, double factor);

/// The blocks of one skipped call. Those that are left go when this does.
class Blocks {
 public:
  /// `models` has one for each slot, and must outlive this.
  explicit Blocks(const std::vector<Allocation>& models);
  Blocks(const Blocks&) = delete;
  Blocks& operator=(const Blocks&) = delete;
  ~Blocks() { clear(); }

  /// `other` gets each move that is not about a slot. Passing blocks go through the allocator all the same, but are
  /// recorded only where they may set a peak.
  void play(const Tape& tape, const std::function<void(const Move&)>& other);
  /// Makes one move ahead of its tape, which then leaves it out.
  c10::Storage take_early(const Move& move, const VirtualStorage& like);
  /// This slot will take other than its learned size.
  void resize(Slot slot, std::int64_t bytes) { sizes_[slot] = bytes; }
  /// This slot will be freed as soon as it is taken.
  void make_brief(Slot slot) { brief_.insert(slot); }
  /// A storage for the slot's block, with the values of `like`. It is null if the slot is free.
  c10::Storage share(Slot slot, const VirtualStorage& like);
  /// A live slot of this size that has not been shared.
  [[nodiscard]] Slot find(std::int64_t bytes) const;
  void release(Slot slot);
  void clear();

 private:
  void take(Device& device, const Move& move);
  bool pass_quietly(Device& device, const Move& move);

  const std::vector<Allocation>& models_;
  std::weak_ptr<const void> session_;
  std::vector<Index> allocations_;         ///< By slot. Empty until a tape is played.
  std::vector<std::uint64_t> unrecorded_;  ///< By slot: the addresses of passing blocks.
  ska::flat_hash_map<Slot, c10::Storage> shared_;
  ska::flat_hash_map<Slot, std::int64_t> sizes_;
  ska::flat_hash_set<Slot> brief_;
  ska::flat_hash_set<Slot> early_;
};

}  // namespace dryfit::device
