#pragma once

#include <ATen/native/DispatchStub.h>

#include <functional>
#include <vector>

// The changes that make torch believe in a GPU. Each records how to undo itself.
namespace dryfit::device {

/// Undoes its changes, last first, when it is destroyed.
class Installation {
 public:
  Installation() = default;
  Installation(const Installation&) = delete;
  Installation& operator=(const Installation&) = delete;
  ~Installation() {
    for (; !undo_.empty(); undo_.pop_back()) undo_.back()();
  }

  void on_removal(std::function<void()> undo) { undo_.push_back(std::move(undo)); }

  /// Holds an object whose destructor undoes a change.
  template <typename Handle>
  void keep(Handle handle) {
    on_removal([held = std::make_shared<Handle>(std::move(handle))] {});
  }

  /// Points one of ATen's per-device function pointers at `function` for CUDA.
  template <typename Stub>
  void replace_stub(Stub& stub, typename Stub::FnPtr function) {
    // A stub has a setter but no getter; its one field holds the pointer.
    static_assert(sizeof(Stub) == sizeof(at::native::DispatchStubImpl));
    void*& pointer = reinterpret_cast<at::native::DispatchStubImpl&>(stub).cuda_dispatch_ptr;
    on_removal([&pointer, original = pointer] { pointer = original; });
    stub.set_cuda_dispatch_ptr(function);
  }

 private:
  std::vector<std::function<void()>> undo_;
};

void install_device_guard(Installation& installation);
/// Returns whether this process has already started a real GPU.
bool install_cuda_hooks(Installation& installation);
void install_ddp_timer(Installation& installation);
void install_attention_choice(Installation& installation, bool real_gpu_has_started);
void install_recurrent_layers(Installation& installation);
void install_sparse_helpers(Installation& installation);

}  // namespace dryfit::device
