#pragma once

#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <deque>
#include <unordered_map>

#include "device/dispatch/operation.h"

namespace dryfit::device {

/// While it lives, our kernel stands in front of every CUDA kernel in torch's dispatcher.
class Interception final {
 public:
  Interception();

  /// Covers the operations of libraries loaded since the last call. Cheap when there are none.
  void cover_new_operations();
  /// Uncovers the operations whose names start with `prefix`, now and later.
  void leave_alone(std::string_view prefix);
  /// Also covers the CPU's kernels, so that what they compute from a tensor without contents has none either.
  void cover_host_kernels();
  void look_rules_up_again();

  void run(const c10::OperatorHandle& handle, torch::jit::Stack& stack);

  /// The entry for this operation and its arguments' metadata, and with `with_results` its results' too.
  Memo& memo_of(const Invocation& invocation, bool with_results);

 private:
  struct Listener;

  void cover(const c10::OperatorHandle& handle);
  /// False if it has none, or if that cannot run and a fake kernel can stand in.
  bool run_host_code(const c10::OperatorHandle& handle, torch::jit::Stack& stack);

  std::atomic<bool> has_new_operations_ = true;
  std::atomic<bool> has_lost_operations_ = false;
  std::deque<Operation> operations_;  // Calls in progress and memo keys point into this.
  ska::flat_hash_map<c10::OperatorHandle, Operation*> by_handle_;
  std::unordered_map<std::string, Memo> memos_;
  std::vector<std::string> left_alone_;
  std::unordered_map<c10::OperatorName, std::vector<c10::RegistrationHandleRAII>> covered_;
  std::unordered_map<c10::OperatorName, c10::SafeKernelFunction> host_code_;  // Of compiled extensions.
  std::vector<c10::RegistrationHandleRAII> on_host_;
  std::vector<c10::RegistrationHandleRAII> general_;
};

}  // namespace dryfit::device
