#include "device/memory/host_ledger.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/flat_hash_map.h>
#include <fmt/format.h>
#include <pthread.h>
#include <sys/mman.h>

#include <bit>
#include <mutex>
#include <set>
#include <unordered_map>

#include "device/dispatch/shapes.h"
#include "device/hooks/installation.h"
#include "device/lock.h"
#include "dryfit/error.h"
#include "dryfit/units.h"

namespace dryfit::device {
namespace {

struct HostBooks {
  struct Block {
    std::int64_t bytes = 0;
    bool is_pinned = false;
    bool is_cached = false;
  };

  bool measures = false;
  std::int64_t limit_bytes = HostLedger::kUnlimited;
  ska::flat_hash_map<void*, Block> blocks;
  std::multiset<std::int64_t> cached;  ///< The sizes of the pinned blocks that are free.
  std::int64_t live_bytes = 0;
  std::int64_t pinned_bytes = 0;
  std::int64_t older_bytes = 0;
  HostMemory peaks;

  [[nodiscard]] std::int64_t room_bytes() const {
    std::int64_t room = 0;
    return __builtin_sub_overflow(limit_bytes, live_bytes, &room) ? limit_bytes : std::max<std::int64_t>(room, 0);
  }

  void enter(void* data, Block block) {
    live_bytes -= std::exchange(blocks[data], block).bytes;  // Someone else may have freed what was here before.
    change(data, block.bytes, block.is_pinned);
  }

  void write_off(void* data) {
    const auto entry = blocks.find(data);
    if (entry == blocks.end()) return;
    if (const Block& block = entry->second; block.is_cached) {
      cached.insert(block.bytes);
    } else {
      change(data, -block.bytes, block.is_pinned);
    }
    blocks.erase(entry);
  }

  void change(void* data, std::int64_t bytes, bool is_pinned) {
    live_bytes += bytes;
    if (is_pinned) pinned_bytes += bytes;
    peaks.peak_bytes = std::max(peaks.peak_bytes, live_bytes);
    peaks.steps_peak_bytes = std::max(peaks.steps_peak_bytes, live_bytes);
    peaks.pinned_bytes = std::max(peaks.pinned_bytes, pinned_bytes);
    if (measures) c10::reportMemoryUsageToProfiler(data, bytes, live_bytes + older_bytes, 0, c10::kCPU);
  }
};

class HostAllocator final : public c10::Allocator {
 public:
  static HostAllocator& instance() {
    static auto* const allocator = [] {
      // A data loader's worker must not inherit a lock that another thread holds.
      const auto unlock = [] { instance().mutex.unlock(); };
      pthread_atfork([] { instance().mutex.lock(); }, unlock, unlock);
      return new HostAllocator();  // Storages point at it until the process ends.
    }();
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t size) override {
    // Scalars and generator states come and go with the garbage collector, and would make equal predictions differ.
    constexpr std::int64_t kLeastPredictedBytes = 8 * kKiB;
    const auto bytes = static_cast<std::int64_t>(size);
    const std::scoped_lock lock(mutex);
    const bool measures = books && books->measures;
    if (!measures && size < kLeastPredictedBytes) return c10::GetDefaultCPUAllocator()->allocate(size);
    TORCH_CHECK_WITH(OutOfMemoryError, !measures || bytes <= books->room_bytes(),
                     fmt::format("Out of memory: {} more were needed, with {} left. Lower --batch.",
                                 format_bytes(bytes), format_bytes(books->room_bytes())));
    void* const data = measures ? c10::alloc_cpu(size) : take_lazily(size);
    // The values and shapes that dryfit computes on the host are no part of a real run.
    const bool counts = measures || (books && !PlainDispatch::active() && !Unrecorded::active());
    if (counts && data != nullptr) books->enter(data, {bytes});
    return {data, data, free_on_host, c10::kCPU};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return free_on_host; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }

  // An offloaded optimizer makes host tensors that are larger than this machine's memory. They never get contents, but
  // Linux refuses such a request outright unless it says that it will not be used in full.
  void* take_lazily(std::size_t size) {
    if (size < kGiB) return c10::alloc_cpu(size);
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) return c10::alloc_cpu(size);  // It gives torch's usual error.
    mapped[data] = size;
    return data;
  }

  /// Fails if the CPU's allocator is not torch's own.
  bool open(HostBooks fresh) {
    if (c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) return false;
    c10::SetCPUAllocator(this);
    books = std::move(fresh);
    return true;
  }

  HostMemory close() {
    if (c10::GetCPUAllocator() == this) c10::SetCPUAllocator(c10::GetDefaultCPUAllocator());
    return std::exchange(books, std::nullopt)->peaks;
  }

  HostBooks* predicted() { return books && !books->measures ? &*books : nullptr; }

  std::mutex mutex;
  std::optional<HostBooks> books;
  std::unordered_map<void*, std::size_t> mapped;
};

/// The allocator, locked for as long as this lives.
struct LockedHost {
  HostAllocator& allocator = HostAllocator::instance();
  std::scoped_lock<std::mutex> lock{allocator.mutex};

  HostAllocator* operator->() const { return &allocator; }
};

}  // namespace

void install_host_allocator(Installation& installation, Recording& recording) {
  if (LockedHost()->open({})) installation.on_removal([&recording] { recording.host = LockedHost()->close(); });
}

std::optional<HostMemory> host_memory() {
  const LockedHost host;
  return host->predicted() != nullptr ? std::optional(host->books->peaks) : std::nullopt;
}

void begin_steps_on_host() {
  const LockedHost host;
  if (HostBooks* books = host->predicted()) books->peaks.steps_peak_bytes = books->live_bytes;
}

void count_on_host(const c10::Storage& storage) {
  if (storage.data_ptr().get_deleter() != free_on_host) return;
  const LockedHost host;
  HostBooks* books = host->predicted();
  if (void* data = storage.data_ptr().get(); books != nullptr && books->blocks.count(data) == 0)
    books->enter(data, {static_cast<std::int64_t>(storage.nbytes())});
}

void* allocate_pinned(std::size_t size, const AllocatorSettings& settings) {
  const LockedHost host;
  void* const data = host->take_lazily(size);
  HostBooks* books = host->predicted();
  if (books == nullptr || size == 0) return data;
  auto bytes = static_cast<std::int64_t>(size);
  const auto rounded = static_cast<std::int64_t>(std::bit_ceil(size));
  const auto is_within = [&](std::optional<std::int64_t> most) { return !most || bytes <= *most; };
  if (is_within(settings.pinned_max_round_bytes) && is_within(settings.pinned_max_cached_bytes)) bytes = rounded;
  // Only a block that rounds to the same power of two is used again.
  if (const auto free = books->cached.lower_bound(bytes); free != books->cached.end() && *free <= rounded) {
    bytes = books->cached.extract(free).value();
    books->change(data, -bytes, /*is_pinned=*/true);
  }
  books->enter(data, {.bytes = bytes, .is_pinned = true, .is_cached = is_within(settings.pinned_max_cached_bytes)});
  return data;
}

void free_on_host(void* data) {
  const LockedHost host;
  if (host->books) host->books->write_off(data);
  if (const auto mapping = host->mapped.extract(data)) {
    munmap(data, mapping.mapped());
  } else {
    c10::free_cpu(data);
  }
}

}  // namespace dryfit::device

namespace dryfit {

HostLedger::HostLedger(std::int64_t limit_bytes) {
  const device::LockedHost host;
  if (host->books && host->books->measures)
    throw Error("Memory is already being measured. Take one measurement at a time.");
  if (!host->open({.measures = true, .limit_bytes = limit_bytes}))
    throw Error("Another library has replaced torch's CPU allocator, so its bytes cannot be counted.");
}

HostLedger::~HostLedger() { device::LockedHost()->close(); }

void HostLedger::adopt(const c10::Storage& storage) {
  c10::DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  // Both deleters end in free_cpu. Memory that any other one frees is not torch's to count.
  const bool is_torchs =
      data.get_deleter() == device::free_on_host ||
      data.compare_exchange_deleter(c10::GetDefaultCPUAllocator()->raw_deleter(), device::free_on_host);
  if (is_torchs && data.get() != nullptr)
    device::LockedHost()->books->blocks[data.get()] = {static_cast<std::int64_t>(storage.nbytes())};
}

std::int64_t HostLedger::live_bytes() const { return device::LockedHost()->books->live_bytes; }
std::int64_t HostLedger::peak_bytes() const { return device::LockedHost()->books->peaks.peak_bytes; }
bool HostLedger::holds(void* data) const { return device::LockedHost()->books->blocks.count(data) > 0; }
void HostLedger::set_older_bytes(std::int64_t bytes) { device::LockedHost()->books->older_bytes = bytes; }

void HostLedger::reset_peak() {
  const device::LockedHost host;
  host->books->peaks.peak_bytes = host->books->live_bytes;
}

}  // namespace dryfit
