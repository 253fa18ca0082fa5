#include "device/memory/private_pools.h"

#include <c10/util/ScopeExit.h>

#include "device/device.h"

namespace dryfit::device {

void PrivatePools::leave(Index pool) {
  const auto last = std::find(entered_.rbegin(), entered_.rend(), pool);
  if (last != entered_.rend()) entered_.erase(std::next(last).base());
}

void PrivatePools::hold(Index pool) {
  device_.initialize();
  ++holders_[pool];
  device_.allocator().hold_pool(pool);
}

void PrivatePools::release(Index pool) {
  if (--holders_[pool] > 0) return;
  holders_.erase(pool);
  device_.allocator().release_pool(pool);
  recorder_.add(EventKind::release_pool, device_.card() * kStreamsPerCard, kNone, pool);
}

PoolState PrivatePools::state_of(Index pool) const {
  PoolState state{.pool = pool};
  for (const VirtualStorage* storage : device_.storages()) {
    if (storage->allocation != kNone && recorder_.recording().allocations[storage->allocation].pool == pool)
      state.blocks.push_back({storage->pointer, storage->allocation, storage->stream});
  }
  return state;
}

void PrivatePools::restore(const PoolState& state, const std::vector<c10::StorageImpl*>& owners) {
  const std::vector<Allocation>& allocations = recorder_.recording().allocations;
  recorder_.enter_operation(kNone);  // One site for all, found before the list is walked.
  const auto done = c10::make_scope_exit([&] { recorder_.leave_operation(); });
  recorder_.site();
  for (VirtualStorage* storage : device_.storages()) {
    if (storage->allocation != kNone && allocations[storage->allocation].pool == state.pool) device_.evict(*storage);
  }
  for (const auto& [pointer, allocation, stream] : state.blocks) {
    const auto owner = std::ranges::find(
        owners, pointer, [](c10::StorageImpl* each) { return each->_mutable_data_ptr_no_checks().get(); });
    c10::DataPtr& memory = owner != owners.end() ? (*owner)->_mutable_data_ptr_no_checks()
                                                 : restored_[reinterpret_cast<std::uintptr_t>(pointer)] =
                                                       borrow_memory(pointer, allocations[allocation].requested_bytes);
    device_.place_as_before(*storage_of(memory), allocation, stream);
  }
}

}  // namespace dryfit::device
