#pragma once

#include <ATen/record_function.h>
#include <c10/core/StorageImpl.h>

#include <cstdint>
#include <mutex>
#include <unordered_map>

#include "device/memory/host_ledger.h"

namespace dryfit::profiling {

/// Finds the most host memory in use during some windows of time. Kineto alone forgets what came before each.
/// It counts what is allocated while it lives, and searches the operations' inputs for older tensors.
class MemoryWatch {
 public:
  MemoryWatch();
  MemoryWatch(const MemoryWatch&) = delete;
  MemoryWatch& operator=(const MemoryWatch&) = delete;
  ~MemoryWatch();

  /// One step shows all the tensors of a loop, and the search slows operations down.
  void stop_searching();
  void open_window();
  void close_window();

  [[nodiscard]] std::int64_t host_peak_bytes() const { return host_peak_bytes_; }

 private:
  struct OlderStorage {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::int64_t bytes;
  };

  static std::unique_ptr<at::ObserverContext> search_inputs(const at::RecordFunction& call);
  void notice(const at::Tensor& tensor);
  /// The peak since the last call, with the older tensors that are still alive.
  std::int64_t take_host_peak();

  HostLedger ledger_;
  std::mutex mutex_;
  std::unordered_map<void*, OlderStorage> older_;
  at::CallbackHandle search_;
  std::int64_t host_peak_bytes_ = 0;
};

}  // namespace dryfit::profiling
