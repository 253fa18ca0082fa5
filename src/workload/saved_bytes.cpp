// LibTorch cannot list what a graph has saved. So this watches the tensors of a forward pass, makes the graph let go,
// and counts the storages that lose a holder.

#include "workload/saved_bytes.h"

#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>

#include <numeric>

#include "device/sparse_parts.h"

namespace dryfit {
namespace {

template <typename Target>
struct Watched {
  c10::weak_intrusive_ptr<Target,
                          typename std::conditional_t<std::is_same_v<Target, c10::TensorImpl>, c10::UndefinedTensorImpl,
                                                      c10::detail::intrusive_target_default_null_type<Target>>>
      weak;
  const c10::StorageImpl* storage = nullptr;
  std::size_t holders = 0;

  [[nodiscard]] bool lost_a_holder() const { return weak.use_count() < holders; }
};

class TensorWatch {
 public:
  explicit TensorWatch(c10::DeviceType device)
      : device_(device),
        outer_(std::exchange(active, this)),
        handle_(at::addThreadLocalCallback(at::RecordFunctionCallback(before, after)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))) {}
  TensorWatch(const TensorWatch&) = delete;
  TensorWatch& operator=(const TensorWatch&) = delete;
  ~TensorWatch() {
    at::removeCallback(handle_);
    active = outer_;
  }

  /// The sizes of the storages that lose a holder, or whose tensors do, while `release` runs.
  ska::flat_hash_map<const c10::StorageImpl*, std::int64_t> released_by(const std::function<void()>& release) {
    ska::flat_hash_map<const c10::StorageImpl*, std::int64_t> sizes;
    for (auto& [address, watched] : storages_) {
      if (const auto storage = watched.weak.lock()) sizes[address] = static_cast<std::int64_t>(storage->nbytes());
      watched.holders = watched.weak.use_count();
    }
    for (auto& [address, watched] : tensors_) watched.holders = watched.weak.use_count();
    release();
    ska::flat_hash_map<const c10::StorageImpl*, std::int64_t> released;
    const auto collect = [&](const auto& table) {
      for (const auto& [address, watched] : table) {
        if (watched.lost_a_holder()) released[watched.storage] = sizes[watched.storage];
      }
    };
    collect(storages_);
    collect(tensors_);
    return released;
  }

 private:
  static std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& call) {
    if (active != nullptr) active->note(call.inputs());
    return nullptr;
  }

  static void after(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    if (active != nullptr) active->note(call.outputs());
  }

  template <typename Values>
  void note(const Values& values) {
    for (const c10::IValue& value : values) {
      for (const at::Tensor& part : dense_parts(value.isTensor() ? value.toTensor() : at::Tensor())) note_tensor(part);
      if (value.isTensorList() || value.isOptionalTensorList()) note(value.toListRef());
    }
  }

  void note_tensor(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.has_storage() || tensor.device().type() != device_) return;
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number() || tensors_.count(tensor.unsafeGetTensorImpl()) > 0) return;
    const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    tensors_.emplace(
        tensor.unsafeGetTensorImpl(),
        Watched<c10::TensorImpl>{decltype(Watched<c10::TensorImpl>::weak)(tensor.getIntrusivePtr()), storage});
    storages_.emplace(storage, Watched<c10::StorageImpl>{tensor.storage().getWeakStorageImpl(), storage});
  }

  static thread_local inline TensorWatch* active = nullptr;
  c10::DeviceType device_;
  TensorWatch* outer_;
  at::CallbackHandle handle_;
  ska::flat_hash_map<const c10::TensorImpl*, Watched<c10::TensorImpl>> tensors_;
  ska::flat_hash_map<const c10::StorageImpl*, Watched<c10::StorageImpl>> storages_;
};

// A checkpoint can hold an input through Python, which shows only if the input then goes. So copies stand in.
std::vector<at::Tensor> copies_of(const std::vector<at::Tensor>& inputs) {
  const at::AutoGradMode with_gradients(true);
  ska::flat_hash_map<const c10::TensorImpl*, at::Tensor> by_original;
  std::vector<at::Tensor> copies;
  for (const at::Tensor& input : inputs) {
    at::Tensor& copy = by_original[input.unsafeGetTensorImpl()];
    if (!copy.defined()) copy = input.clone();
    copies.push_back(copy);
  }
  return copies;
}

void release_graph(torch::autograd::Node* root) {
  std::vector<torch::autograd::Node*> waiting = {root};
  ska::flat_hash_set<torch::autograd::Node*> seen = {nullptr, root};
  while (root != nullptr && !waiting.empty()) {
    torch::autograd::Node* node = waiting.back();
    waiting.pop_back();
    node->release_variables();
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      if (seen.insert(edge.function.get()).second) waiting.push_back(edge.function.get());
    }
  }
}

}  // namespace

std::int64_t saved_for_backward_bytes(TrainingStep& step, c10::Device device) {
  TensorWatch watch(device.type());
  const auto graph = step.forward(copies_of(step.inputs())).grad_fn();
  auto saved = watch.released_by([&] { release_graph(graph.get()); });
  for (const auto& owned : {step.parameters(), step.model().buffers()}) {
    for (const auto& [name, tensor] : owned) {
      for (const at::Tensor& part : dense_parts(tensor)) {
        if (part.has_storage()) saved.erase(part.storage().unsafeGetStorageImpl());
      }
    }
  }
  return std::accumulate(saved.begin(), saved.end(), std::int64_t{0},
                         [](std::int64_t sum, const auto& entry) { return sum + entry.second; });
}

}  // namespace dryfit
