#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "dryfit/recording.h"

namespace at {
class Tensor;
}

namespace c10 {
struct Storage;
}

// Between the library and its own Python package. It is not part of the API, and may change in any release.
namespace dryfit {

class VirtualGpu;

/// What a language that drives LibTorch, such as Python, adds to every virtual GPU.
class Frontend {
 public:
  virtual ~Frontend() = default;

  virtual void open(VirtualGpu& gpu) = 0;
  /// Called while the GPU still works.
  virtual void close() = 0;

  /// The user's line that is running, or null. The same line gives the same pointer until `close`.
  virtual const SourceLine* current_line() = 0;

  /// The plain tensor inside one of the frontend's own wrappers, such as a DTensor's shard.
  virtual at::Tensor unwrap(const at::Tensor& wrapper) = 0;

  /// What makes another such wrapper around a plain tensor, and holds none. Null for a kind that cannot be made.
  virtual std::function<at::Tensor(const at::Tensor&)> wrapper_like(const at::Tensor& /*wrapper*/) { return {}; }

  /// For a quantized tensor of the frontend's own: how many numbers it stands for. No value for any other.
  virtual std::optional<std::int64_t> unpacked_elements(const at::Tensor& tensor) = 0;
  /// The tensors that hold such a tensor's codes and scales.
  virtual std::vector<at::Tensor> packed_parts(const at::Tensor& tensor) = 0;

  /// A value that needs real data is about to reach the program, so what it writes from now on may be wrong. May throw.
  virtual void value_made_up() {}

  struct Callers {
    std::uint64_t key = 0;  ///< The same whenever the same calls, outside torch and the language's own code, led here.
    bool is_in_torch = false;  ///< The innermost call is torch's own.
  };
  virtual Callers callers() { return {}; }

  /// Whether this host tensor is a model's parameter, trained or frozen.
  virtual bool is_parameter(const at::Tensor& /*tensor*/) { return false; }

  /// Runs `wait`, which blocks on another thread, without holding any lock that thread may need.
  virtual void while_blocked(const std::function<void()>& wait) = 0;
};

void set_frontend(std::shared_ptr<Frontend> frontend);

/// For a frontend that knows its modules: `declare_module` once per module, then `enter_module` and `leave_module`
/// around each call. All do nothing while no virtual GPU is open.
Index declare_module(const Module& module);
Index current_module();
void enter_module(Index module);
/// `output_elements` is given for a leaf module that returned.
void leave_module(std::optional<std::int64_t> output_elements);

/// For compiled code, which runs no line or module of the user's: all work is put down to these until `free_site`.
void fix_site(Index module, Index source, std::string_view operation, bool recomputes);
void free_site();
Index declare_source(const SourceLine& line);

/// A virtual tensor's values on the host, if they are real or representative. Asking is no assumption.
std::optional<at::Tensor> known_values(const at::Tensor& tensor);

/// If this is a large floating-point host tensor: from now on nothing is really written to it or computed from it.
bool leave_without_contents(const at::Tensor& tensor, bool whatever_its_size = false);

/// The 1 of "cuda:1", for this thread.
std::int64_t current_device_index();
/// Throws if there is no such GPU.
void select_device(std::int64_t index);

/// CUDA starts, as it does at torch's first question about the card. The allocator reads its settings then.
void initialize_cuda();

/// How long the host has worked and waited, by the time model. No value if the card's data sheet lacks a rate.
std::optional<double> host_seconds();

/// The CPU reads and writes so many bytes for an offloaded optimizer.
void record_host_work(const std::string& name, double bytes);

/// For the operations whose names start with `prefix`: their CUDA kernels only call other operations, so they can run.
void run_own_kernels(std::string_view prefix);

/// Whether this card's fused kernel for `backend`, a number of at::SDPBackend, takes these arguments.
bool attention_allows(int backend, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                      const std::optional<at::Tensor>& mask, double dropout, bool causal, bool grouped);

/// How many kernels have changed a virtual tensor's storage in place; 0 for other tensors.
std::int64_t write_count(const at::Tensor& tensor);

/// Drops what the virtual GPU knows of a tensor's values, after a kernel that it did not see has written to it.
void forget_values(const at::Tensor& tensor);

/// Resizes a virtual tensor's storage, which torch does without the dispatcher.
void resize_virtual_storage(const c10::Storage& storage, std::int64_t bytes);

}  // namespace dryfit
