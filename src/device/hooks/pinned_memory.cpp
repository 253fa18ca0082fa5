#include "device/hooks/pinned_memory.h"

#include <mutex>
#include <unordered_set>

#include "device/memory/host_ledger.h"
#include "device/session.h"

namespace dryfit::device {
namespace {

AllocatorSettings pinned_settings() {
  const DeviceLock lock;
  return AllocatorSettings::parse(Session::current() != nullptr ? recorder().recording().allocator_settings : "");
}

class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& instance() {
    static auto* const allocator = new PinnedAllocator();  // Its memory outlives any virtual GPU.
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = allocate_pinned(bytes, pinned_settings());
    const std::scoped_lock lock(mutex_);
    blocks_.insert(data);
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }

  bool owns(const void* data) {
    const std::scoped_lock lock(mutex_);
    return blocks_.contains(data);
  }

 private:
  static void release(void* data) {
    const std::scoped_lock lock(instance().mutex_);
    instance().blocks_.erase(data);
    free_on_host(data);
  }

  std::mutex mutex_;
  std::unordered_set<const void*> blocks_;
};

}  // namespace

c10::Allocator& pinned_allocator() { return PinnedAllocator::instance(); }
bool is_pinned(const void* data) { return PinnedAllocator::instance().owns(data); }

}  // namespace dryfit::device
