#include "device/memory/host_memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <sys/mman.h>

#include <mutex>
#include <unordered_map>

#include "device/dispatch/shapes.h"
#include "device/hooks/installation.h"
#include "device/lock.h"
#include "device/memory/host_ledger.h"
#include "dryfit/units.h"

namespace dryfit::device {
namespace {

constexpr std::size_t kLeastMappedBytes = kGiB;
// Scalars and generator states come and go with the garbage collector, and would make equal runs differ.
constexpr std::size_t kLeastCountedBytes = 8 * kKiB;

struct Mappings {
  std::mutex mutex;
  std::unordered_map<void*, std::size_t> bytes;
};

Mappings& mappings() {
  static auto* const all = [] {
    const auto unlock = [] { mappings().mutex.unlock(); };
    pthread_atfork([] { mappings().mutex.lock(); }, unlock, unlock);
    return new Mappings();  // Tensors are freed after statics are destroyed.
  }();
  return *all;
}

class HostAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes < kLeastCountedBytes) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    void* data = allocate_on_host(bytes);
    // The values and shapes that dryfit computes on the host are no part of a real run.
    if (!PlainDispatch::active() && !Unrecorded::active())
      HostMemoryLedger::instance().add(data, static_cast<std::int64_t>(bytes));
    return {data, data, free_on_host, c10::Device(c10::kCPU)};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return free_on_host; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

void* allocate_on_host(std::size_t bytes) {
  if (bytes < kLeastMappedBytes) return c10::alloc_cpu(bytes);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) return c10::alloc_cpu(bytes);  // It gives torch's usual error.
  const std::scoped_lock lock(mappings().mutex);
  mappings().bytes[data] = bytes;
  return data;
}

void free_on_host(void* data) {
  HostMemoryLedger::instance().remove(data);
  const std::scoped_lock lock(mappings().mutex);
  if (const auto mapping = mappings().bytes.extract(data)) {
    munmap(data, mapping.mapped());
  } else {
    c10::free_cpu(data);
  }
}

void count_on_host(const c10::Storage& storage) {
  if (storage.data_ptr().get_deleter() == free_on_host)
    HostMemoryLedger::instance().add(storage.data(), static_cast<std::int64_t>(storage.nbytes()));
}

void install_host_allocator(Installation& installation, Recording& recording) {
  static auto* const allocator = new HostAllocator();                   // Storages point at it until the process ends.
  if (c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) return;  // Someone is counting host memory.
  c10::SetCPUAllocator(allocator);
  HostMemoryLedger::instance().start();
  installation.on_removal([&recording] {
    recording.host = HostMemoryLedger::instance().stop();
    if (c10::GetCPUAllocator() == allocator) c10::SetCPUAllocator(c10::GetDefaultCPUAllocator());
  });
}

}  // namespace dryfit::device
