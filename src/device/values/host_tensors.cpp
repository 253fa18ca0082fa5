#include "device/values/host_tensors.h"

#include <sys/mman.h>
#include <unistd.h>

#include <span>
#include <unordered_map>

#include "device/session.h"

namespace dryfit {
namespace device {
namespace {

struct HostRecord {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // Keeps the address from being reused.
  Contents contents;
  Bounds bounds;
};

auto& host_records() {
  static auto* const records = new std::unordered_map<const c10::StorageImpl*, HostRecord>();
  return *records;
}

void drop_expired_records() {
  static std::size_t next_sweep = 0;
  if (host_records().size() < next_sweep) return;
  std::erase_if(host_records(), [](const auto& entry) { return entry.second.storage.expired(); });
  next_sweep = (2 * host_records().size()) + 64;
}

}  // namespace

std::optional<Contents> host_contents_of(const c10::Storage& storage) {
  const DeviceLock lock;
  const auto found = host_records().find(storage.unsafeGetStorageImpl());
  return found == host_records().end() ? std::nullopt : std::optional(found->second.contents);
}

Bounds host_bounds_of(const c10::Storage& storage) {
  const DeviceLock lock;
  const auto found = host_records().find(storage.unsafeGetStorageImpl());
  return found == host_records().end() ? Bounds{} : found->second.bounds;
}

void set_host_contents(const at::Tensor& tensor, Contents contents, Bounds bounds) {
  if (!tensor.is_cpu() || !tensor.has_storage()) return;
  const DeviceLock lock;
  drop_expired_records();
  HostRecord& record =
      host_records()
          .try_emplace(tensor.storage().unsafeGetStorageImpl(), tensor.storage().getWeakStorageImpl(), contents)
          .first->second;
  record.contents = std::max(record.contents, std::min(contents, Contents::unknown));
  record.bounds = tensor.nbytes() == tensor.storage().nbytes() ? bounds : Bounds{};
  if (Session::current() != nullptr) session().interception().cover_host_kernels();
}

void zero_lightly(const at::Tensor& tensor) {
  if (!tensor.is_non_overlapping_and_dense()) return;
  const std::span bytes(static_cast<char*>(tensor.mutable_data_ptr()), tensor.nbytes());
  const auto page = static_cast<std::size_t>(getpagesize());
  const std::size_t head =
      std::min((page - (reinterpret_cast<std::uintptr_t>(bytes.data()) % page)) % page, bytes.size());
  const std::size_t pages = (bytes.size() - head) / page * page;
  std::ranges::fill(bytes.first(head), 0);
  madvise(bytes.subspan(head).data(), pages, MADV_DONTNEED);
  std::ranges::fill(bytes.subspan(head + pages), 0);
}

}  // namespace device

bool has_contents(const c10::Storage& storage) {
  return device::storage_of(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks()) == nullptr &&
         !device::host_contents_of(storage);
}

bool leave_without_contents(const at::Tensor& tensor, bool whatever_its_size) {
  const bool is_large_weight =
      tensor.is_floating_point() && std::cmp_greater_equal(tensor.nbytes(), device::kLargeHostBytes);
  if (!tensor.is_cpu() || !tensor.has_storage() || !(is_large_weight || whatever_its_size)) return false;
  const device::DeviceLock lock;
  device::set_host_contents(tensor, device::Contents::unknown);
  device::recorder().assume_throughout(
      "Large weights on the host were left without contents: their initialisation and loading were skipped.",
      "weights without contents");
  return true;
}

}  // namespace dryfit
