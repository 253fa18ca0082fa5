#include "device/memory/storage.h"

#include <ATen/EmptyTensor.h>

#include "device/session.h"
#include "driver/contract.h"
#include "dryfit/units.h"

namespace dryfit::device {
namespace {

void delete_storage(void* context) {
  const std::unique_ptr<VirtualStorage> storage(static_cast<VirtualStorage*>(context));
  const DeviceLock lock;
  storage->visit.reset();
  if (storage->device != nullptr) storage->device->release(*storage);
}

Device& device_at(c10::DeviceIndex index) {
  check_device_exists(index);
  return session().device(card_at(index));
}

class VirtualAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    constexpr std::size_t kLargestBytes = std::size_t{1} << 56;
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= kLargestBytes, "A tensor of ", bytes,
                     " bytes is beyond any GPU and beyond dryfit's limit of 65,536 TiB. Use smaller sizes.");
    const DeviceLock lock;
    auto storage = std::make_unique<VirtualStorage>();
    storage->bytes = static_cast<std::int64_t>(bytes);
    if (is_visiting() && bytes > 0) storage->visit = session().visits().take(storage->bytes);
    current_device().acquire(*storage);
    void* pointer = storage->pointer = next_pointer(storage->bytes);
    return {pointer, storage.release(), delete_storage, cuda_device()};
  }

  void copy_data(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) const override {}
  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    const DeviceLock lock;
    for (Device& each : session().devices()) each.empty_cache();
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    const DeviceLock lock;
    const VirtualStorage* storage = storage_of(pointer);
    if (storage != nullptr && storage->device != nullptr)
      storage->device->record_stream(*storage, stream_index(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const DeviceLock lock;
    const AllocatorStats& ours = device_at(device).allocator().stats();
    const auto convert = [](const PoolCounters& pools) {
      const auto one = [](const Counter& counter) {
        return c10::CachingAllocator::Stat{counter.current, counter.peak, counter.allocated, counter.freed};
      };
      return c10::CachingAllocator::StatArray{one(pools.all), one(pools.small_pool), one(pools.large_pool)};
    };
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation = convert(ours.allocation);
    stats.segment = convert(ours.segment);
    stats.active = convert(ours.active);
    stats.inactive_split = convert(ours.inactive_split);
    stats.allocated_bytes = convert(ours.allocated_bytes);
    stats.reserved_bytes = convert(ours.reserved_bytes);
    stats.active_bytes = convert(ours.active_bytes);
    stats.inactive_split_bytes = convert(ours.inactive_split_bytes);
    stats.requested_bytes = convert(ours.requested_bytes);
    stats.num_alloc_retries = ours.num_alloc_retries;
    stats.num_ooms = ours.num_ooms;
    stats.num_device_alloc = ours.num_device_alloc;
    stats.num_device_free = ours.num_device_free;
    stats.max_split_size = -1;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    const DeviceLock lock;
    device_at(device).allocator().reset_accumulated_stats();
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    const DeviceLock lock;
    device_at(device).allocator().reset_peak_stats();
  }

  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const DeviceLock lock;
    return {device_at(device).free_bytes(), device_at(device).total_bytes()};
  }
};

at::Tensor described(at::TensorBase tensor) {
  const DeviceLock lock;
  VirtualStorage& storage = *storage_of(tensor);
  storage.owner = tensor.storage().getWeakStorageImpl();
  if (storage.device != nullptr) storage.device->describe(storage, tensor);
  return at::Tensor(std::move(tensor));
}

constexpr c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

}  // namespace

void* next_pointer(std::int64_t bytes) {
  static std::uint64_t offset = 0;
  const std::uint64_t pointer = driver::kFirstPointer + offset;
  offset = (offset + round_up(bytes, 512)) % driver::kPointerSpan;
  return bytes == 0 ? nullptr : reinterpret_cast<void*>(pointer);  // NOLINT(performance-no-int-to-ptr)
}

c10::DeviceAllocator& virtual_allocator() {
  static auto* const allocator = new VirtualAllocator();  // Storages point at it until the process ends.
  return *allocator;
}

c10::DataPtr borrow_memory(void* pointer, std::int64_t bytes) {
  const DeviceLock lock;
  const Unrecorded takes_no_memory;
  auto storage = std::make_unique<VirtualStorage>();
  storage->bytes = bytes;
  storage->pointer = pointer;
  storage->contents = Contents::unknown;
  current_device().acquire(*storage);
  return {pointer, storage.release(), delete_storage, cuda_device()};
}

c10::Storage adopt_block(Index allocation, const VirtualStorage& like) {
  const Allocation& block = recorder().recording().allocations[allocation];
  auto storage = std::make_unique<VirtualStorage>(like);
  VirtualStorage& adopted = *storage;
  adopted.bytes = block.requested_bytes;
  adopted.allocation = allocation;
  adopted.address = block.address;
  adopted.pointer = next_pointer(adopted.bytes);
  const Unrecorded has_its_memory;
  session().device(block.device).acquire(adopted);
  c10::Storage owner(c10::Storage::use_byte_size_t(), adopted.bytes,
                     {adopted.pointer, storage.release(), delete_storage, cuda_device(block.device)},
                     &virtual_allocator(), /*resizable=*/true);
  adopted.owner = owner.getWeakStorageImpl();
  return owner;
}

VirtualStorage* storage_of(const c10::DataPtr& pointer) {
  return pointer.get_deleter() == delete_storage ? static_cast<VirtualStorage*>(pointer.get_context()) : nullptr;
}

VirtualStorage* storage_of(const at::TensorBase& tensor) {
  if (!tensor.defined()) return nullptr;
  c10::StorageImpl* storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  return storage == nullptr ? nullptr : storage_of(storage->_mutable_data_ptr_no_checks());
}

at::Tensor make_tensor(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::MemoryFormat format) {
  return described(at::detail::empty_generic(sizes, &virtual_allocator(), kCudaKeys, dtype, format));
}

at::Tensor make_tensor(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype) {
  return described(at::detail::empty_strided_generic(sizes, strides, &virtual_allocator(), kCudaKeys, dtype));
}

void resize_storage(const c10::Storage& storage, std::int64_t bytes) {
  const DeviceLock lock;
  const OnCard on_card(card_at(storage.device().index()));
  c10::DataPtr pointer = virtual_allocator().allocate(bytes);
  VirtualStorage& resized = *storage_of(pointer);
  resized.owner = storage.getWeakStorageImpl();
  if (const VirtualStorage* old = storage_of(storage.data_ptr())) {
    if (old->bytes > 0 && old->contents != Contents::blank) resized.contents = Contents::unknown;
  }
  storage.set_data_ptr_noswap(std::move(pointer));
  storage.set_nbytes(static_cast<std::size_t>(bytes));
}

void resize_tensor(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::OptionalIntArrayRef strides) {
  at::detail::check_size_nonnegative(sizes);
  const auto offset = static_cast<std::size_t>(tensor.storage_offset());
  const std::size_t bytes = strides ? at::detail::computeStorageNbytes(sizes, *strides, tensor.itemsize(), offset)
                                    : at::detail::computeStorageNbytesContiguous(sizes, tensor.itemsize(), offset);
  const bool grows = bytes > tensor.storage().nbytes() && c10::multiply_integers(sizes) > 0;
  if (grows) resize_storage(tensor.storage(), static_cast<std::int64_t>(bytes));
  if (strides) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, *strides);
  } else if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  if (grows) described(tensor);
}

}  // namespace dryfit::device
