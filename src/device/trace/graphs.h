#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "dryfit/recording.h"

// CUDA graphs and private memory pools on the open virtual GPU. torch's own Python runs on top of these.
namespace dryfit {

/// The kernels that were captured, in the order of their launches.
struct CapturedGraph {
  std::vector<Event> operations;
  std::shared_ptr<void> own_memory;  ///< What the driver keeps for them.
};

/// Between these two, kernels are noted and do not run.
void begin_capture();
CapturedGraph end_capture();
bool is_capturing();
/// Runs them on the current stream, one after another, with no launches but the first.
void replay_graph(const CapturedGraph& graph);

/// The GPU time that `work` would take. It takes no memory and leaves no trace.
double rehearse(const std::function<void()>& work);

/// Pools are numbered from 1. Between these two, all new memory comes from that one.
void enter_pool(Index pool);
void leave_pool(Index pool);
/// A pool keeps its memory until each `hold_pool` has had its `release_pool`.
void hold_pool(Index pool);
void release_pool(Index pool);

/// The blocks that were in use in a pool at one moment.
struct PoolState {
  struct Block {
    void* pointer = nullptr;
    Index allocation = kNone;
    Index stream = 0;
  };
  Index pool = 0;
  std::vector<Block> blocks;
};

PoolState pool_state(Index pool);
/// Puts a pool back in that state. Each block goes to the one of `owners` that points to it, or else stays in use until
/// `free_restored_block`.
void restore_pool(const PoolState& state, const std::vector<c10::StorageImpl*>& owners);
void free_restored_block(std::uintptr_t pointer);

/// A storage for a graph's output, whose memory is the pool's.
c10::Storage storage_at(std::uintptr_t pointer, std::int64_t bytes);
bool owns_memory(c10::StorageImpl& storage);
/// Frees the memory, though the storage lives on.
void disown_memory(c10::StorageImpl& storage);
at::Tensor tensor_on(const c10::Storage& storage, c10::ScalarType dtype, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides, std::int64_t offset);

}  // namespace dryfit
