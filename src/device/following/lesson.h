#pragma once

#include <torch/csrc/autograd/edge.h>

#include <memory>
#include <span>

#include "device/following/chronicle.h"
#include "device/following/script.h"

namespace dryfit::device {

/// Watches one call run, and then its backward pass, and writes its Script. A call that leaves anything behind which a
/// Script cannot give, or whose insides the rest of the program uses, is flawed.
class Lesson {
 public:
  Lesson(const ModelCall& call, Chronicle& chronicle);

  void end_call(const ModelCall& call, std::span<const at::Tensor> results, std::shared_ptr<void> form,
                std::uint64_t form_digest);
  [[nodiscard]] bool awaits_backward() const { return !flaw_ && end_node_ > first_node_ && has_graph_; }
  /// All that its graph held is gone, though no backward pass came.
  [[nodiscard]] bool was_dropped() const;

  [[nodiscard]] std::uint64_t first_node() const { return first_node_; }
  [[nodiscard]] bool made_node(std::uint64_t node) const { return first_node_ <= node && node < end_node_; }
  /// The coming backward pass goes along this edge, into the call's nodes or out of them.
  void note_entry(const torch::autograd::Edge& edge);
  void note_exit(const torch::autograd::Edge& edge);
  [[nodiscard]] bool is_reached() const { return script_->backward.has_value(); }
  /// The events up to `end` that the Chronicle has not yet timed are of this call's backward pass.
  void add_backward_events(std::size_t end);
  /// `leaves` are all that the pass has given gradients to directly.
  void end_backward(const ska::flat_hash_set<const c10::TensorImpl*>& leaves);
  /// Its graph has a Python node or a leaf of its own, and only those keep tensors beyond the backward pass.
  void note_keeping_node() { may_linger_ = true; }
  /// Blocks are still alive that are taken to go with its graph.
  [[nodiscard]] bool lingers() const;

  void set_flawed(bool in_backward = false) { flaw_ = flaw_.value_or(steps::Flaw{in_backward}); }
  /// Tells `repeats` what came of it.
  void report(steps::Repeats& repeats);
  [[nodiscard]] const Script& script() const { return *script_; }
  [[nodiscard]] const steps::CallKey& key() const { return key_; }

 private:
  /// A block, for as long as it lives.
  struct Held {
    Index allocation = kNone;
    std::int64_t serial = 0;

    static Held of(const at::Tensor& tensor);
    [[nodiscard]] bool is_alive() const;
    bool operator==(const Held&) const = default;
  };
  /// A node's sequence number and one of its inputs, or else a leaf's address.
  using EdgeId = std::pair<std::uint64_t, std::uint32_t>;

  static EdgeId id_of(const at::Tensor& tensor);
  static EdgeId id_of(const torch::autograd::Edge& edge);
  void write(Tape& tape, std::size_t end);
  void write_foreign_free(Tape& tape, const Event& event);
  void add_result(const ModelCall& call, const at::Tensor& result);
  void add_gradient(std::size_t weight, const at::Tensor& gradient);
  [[nodiscard]] Slot slot_of(const at::Tensor& tensor) const;
  [[nodiscard]] std::vector<at::Tensor> gradients() const;
  [[nodiscard]] std::vector<Slot> blocks_left_behind() const;

  Chronicle& chronicle_;
  steps::CallKey key_;
  std::shared_ptr<Script> script_ = std::make_shared<Script>();
  std::optional<steps::Flaw> flaw_;
  std::uint64_t form_digest_ = 0;
  std::uint64_t first_node_ = 0;
  std::uint64_t end_node_ = 0;
  bool has_graph_ = false;
  bool expects_backward_;
  std::vector<Held> made_;  ///< By slot.
  ska::flat_hash_map<Index, Slot> live_slots_;
  std::int64_t held_bytes_ = 0;
  std::vector<Held> inputs_;
  std::vector<std::int64_t> input_writes_;
  std::vector<EdgeId> input_edges_;
  std::vector<EdgeId> result_edges_;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> weights_;
  std::vector<std::optional<Held>> gradients_before_;
  ska::flat_hash_set<const c10::TensorImpl*> own_leaves_;
  bool may_linger_ = false;
  int tiny_blocks_freed_ = 0;  ///< Of those that it did not make. It may leave as many, as a cache of lengths does.
};

}  // namespace dryfit::device
