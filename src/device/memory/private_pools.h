#pragma once

#include <map>

#include "device/trace/graphs.h"
#include "device/trace/recorder.h"

namespace dryfit::device {

class Device;

/// The allocator's private pools, as CUDA graphs and torch.cuda.MemPool use them.
class PrivatePools {
 public:
  PrivatePools(Device& device, Recorder& recorder) : device_(device), recorder_(recorder) {}

  /// Where memory is taken from now. 0 is the ordinary pool.
  [[nodiscard]] Index current() const { return entered_.empty() ? 0 : entered_.back(); }
  void enter(Index pool) { entered_.push_back(pool); }
  void leave(Index pool);

  /// A pool keeps its memory until each `hold` has had its `release`.
  void hold(Index pool);
  void release(Index pool);

  [[nodiscard]] PoolState state_of(Index pool) const;
  void restore(const PoolState& state, const std::vector<c10::StorageImpl*>& owners);
  void free_restored_block(std::uintptr_t pointer) { restored_.erase(pointer); }
  void forget_restored_blocks() { restored_.clear(); }

 private:
  Device& device_;
  Recorder& recorder_;
  std::vector<Index> entered_;
  std::map<Index, std::int64_t> holders_;
  std::map<std::uintptr_t, c10::DataPtr> restored_;  ///< Those that no tensor owns.
};

}  // namespace dryfit::device
