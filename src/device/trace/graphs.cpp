#include "device/trace/graphs.h"

#include "device/session.h"

namespace dryfit {
namespace {

/// Holds the lock for as long as the expression that uses it.
struct LockedDevice {
  device::Device* operator->() const { return &device::current_device(); }
  device::DeviceLock lock;
};

}  // namespace

void begin_capture() { LockedDevice()->streams().begin_capture(/*is_rehearsal=*/false); }
bool is_capturing() { return LockedDevice()->streams().is_capturing(); }
void replay_graph(const CapturedGraph& graph) { LockedDevice()->streams().replay(graph.operations); }

CapturedGraph end_capture() {
  constexpr std::int64_t kBytesPerKernel = 10'000;  // As NVIDIA found, in NVIDIA/cccl pull request 3768.
  const device::DeviceLock lock;
  CapturedGraph graph{device::streams().end_capture()};
  graph.own_memory =
      device::session().outside().take(&OutsideMemory::graph_bytes, kBytesPerKernel * std::ssize(graph.operations));
  return graph;
}

double rehearse(const std::function<void()>& work) {
  LockedDevice()->streams().begin_capture(/*is_rehearsal=*/true);
  std::vector<Event> operations;
  {
    const auto end = c10::make_scope_exit([&] { operations = LockedDevice()->streams().end_capture(); });
    work();
  }
  return LockedDevice()->streams().seconds_of(operations);
}

void enter_pool(Index pool) { LockedDevice()->pools().enter(pool); }
void leave_pool(Index pool) { LockedDevice()->pools().leave(pool); }
void hold_pool(Index pool) { LockedDevice()->pools().hold(pool); }
void release_pool(Index pool) { LockedDevice()->pools().release(pool); }
PoolState pool_state(Index pool) { return LockedDevice()->pools().state_of(pool); }
void free_restored_block(std::uintptr_t pointer) { LockedDevice()->pools().free_restored_block(pointer); }

void restore_pool(const PoolState& state, const std::vector<c10::StorageImpl*>& owners) {
  LockedDevice()->pools().restore(state, owners);
}

c10::Storage storage_at(std::uintptr_t pointer, std::int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  c10::DataPtr memory = device::borrow_memory(reinterpret_cast<void*>(pointer), bytes);
  device::VirtualStorage& borrowed = *device::storage_of(memory);
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, std::move(memory));
  borrowed.owner = storage.getWeakStorageImpl();
  return storage;
}

bool owns_memory(c10::StorageImpl& storage) {
  const device::DeviceLock lock;
  const device::VirtualStorage* ours = device::storage_of(storage._mutable_data_ptr_no_checks());
  return ours != nullptr && ours->allocation != kNone;
}

void disown_memory(c10::StorageImpl& storage) {
  if (device::VirtualStorage* ours = device::storage_of(storage._mutable_data_ptr_no_checks()))
    LockedDevice()->evict(*ours);
}

at::Tensor tensor_on(const c10::Storage& storage, c10::ScalarType dtype, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides, std::int64_t offset) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

}  // namespace dryfit
