#include "device/following/lesson.h"

#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "device/session.h"

namespace dryfit::device {
namespace {

constexpr std::int64_t kTinyBytes = 512;  // The allocator's smallest block.

}  // namespace

Lesson::Held Lesson::Held::of(const at::Tensor& tensor) {
  const VirtualStorage* storage = tensor.defined() ? storage_of(local_part(tensor)) : nullptr;
  if (storage == nullptr || storage->device == nullptr || storage->allocation == kNone) return {};
  return {storage->allocation, recorder().serials[storage->allocation]};
}

bool Lesson::Held::is_alive() const { return allocation != kNone && recorder().serials[allocation] == serial; }

Lesson::EdgeId Lesson::id_of(const at::Tensor& tensor) {
  if (const auto& node = tensor.grad_fn()) return {node->sequence_nr(), tensor.output_nr()};
  return {reinterpret_cast<std::uintptr_t>(tensor.unsafeGetTensorImpl()), 0};
}

Lesson::EdgeId Lesson::id_of(const torch::autograd::Edge& edge) {
  const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(edge.function.get());
  return leaf != nullptr ? id_of(leaf->variable) : EdgeId(edge.function->sequence_nr(), edge.input_nr);
}

Lesson::Lesson(const ModelCall& call, Chronicle& chronicle)
    : chronicle_(chronicle), key_(call.key), expects_backward_(call.expects_backward) {
  for (const at::Tensor& input : call.inputs) {
    inputs_.push_back(Held::of(input));
    input_writes_.push_back(write_count(input));
    input_edges_.push_back(id_of(input));
    script_->inputs.push_back({.bytes = input.layout() == c10::kStrided ? input.numel() * input.element_size() : 0});
  }
  for (const at::Tensor& weight : call.weights) {
    weights_.emplace_back(weight.getIntrusivePtr());
    gradients_before_.push_back(weight.grad().defined() ? std::optional(Held::of(weight.grad())) : std::nullopt);
  }
  if (call.has_backward_hooks && call.key.caller.has_gradients) set_flawed();
  chronicle_.catch_up();
  first_node_ = at::sequence_number::peek();
}

void Lesson::write_foreign_free(Tape& tape, const Event& event) {
  const auto is_it = [&](const std::optional<Held>& held) { return held && held->allocation == event.subject; };
  const auto input = std::ranges::find_if(inputs_, is_it);
  if (!is_reached()) {
    if (!std::ranges::any_of(gradients_before_, is_it)) {
      recorder().recording().allocations[event.subject].requested_bytes <= kTinyBytes ? void(++tiny_blocks_freed_)
                                                                                      : set_flawed();
      return;
    }
    if (tape.moves.empty() || tape.moves.back().kind != Move::Kind::clear_gradients)
      tape.moves.push_back({.kind = Move::Kind::clear_gradients, .event = event});
  } else if (input != inputs_.end()) {
    const auto place = static_cast<Slot>(input - inputs_.begin());
    script_->inputs[place].is_saved = true;
    tape.moves.push_back({.kind = Move::Kind::free_input, .slot = place, .event = event});
  } else {
    const std::int64_t bytes = recorder().recording().allocations[event.subject].requested_bytes;
    tape.moves.push_back({.kind = Move::Kind::free_other, .bytes = bytes, .event = event});
  }
}

void Lesson::write(Tape& tape, std::size_t end) {
  const Recording& recording = recorder().recording();
  const double start_seconds = chronicle_.seconds();
  for (const Event& event : chronicle_.catch_up(end)) {
    if (event.kind == EventKind::allocate) {
      const auto slot = static_cast<Slot>(made_.size());
      const Allocation& block = script_->blocks.emplace_back(recording.allocations[event.subject]);
      made_.push_back({event.subject, recorder().serials[event.subject]});
      if (made_.back().serial == 0) made_.back() = {};
      live_slots_[event.subject] = slot;
      tape.moves.push_back({.slot = slot, .bytes = block.requested_bytes, .event = event});
      script_->rise_bytes = std::max(script_->rise_bytes, held_bytes_ += block.requested_bytes);
      if (block.pool != 0) set_flawed(is_reached());
    } else if (event.kind == EventKind::free) {
      if (const auto own = live_slots_.find(event.subject); own != live_slots_.end()) {
        tape.moves.push_back({.kind = Move::Kind::free, .slot = own->second, .event = event});
        tape.moves.back().event.value = 0;
        held_bytes_ -= script_->blocks[own->second].requested_bytes;
        for (Script::Result& result : script_->results) result.is_saved |= result.model.slot == own->second;
        live_slots_.erase(own);
      } else if (event.value == 0) {  // A garbage collector's frees are none of the call's.
        write_foreign_free(tape, event);
      }
    } else if (event.kind == EventKind::operation) {
      ++tape.operations;
      tape.host_seconds += chronicle_.host_seconds_of(event.subject);
      tape.communicates |= recording.signatures[event.subject].work.kind == KernelKind::collective;
      if (event.value > 0) set_flawed(is_reached());  // A CUDA graph has state of its own.
    } else if (event.kind == EventKind::empty_cache) {
      tape.moves.push_back({.kind = Move::Kind::empty_cache, .event = event});
    } else if (event.kind == EventKind::meet) {
      tape.channels.push_back(event.subject);
    }
    tape.waits |= event.kind == EventKind::synchronize && event.value == 0;
  }
  tape.device_seconds += chronicle_.seconds() - start_seconds;
}

Slot Lesson::slot_of(const at::Tensor& tensor) const {
  const Held held = Held::of(tensor);
  const auto found = live_slots_.find(held.allocation);
  return found != live_slots_.end() && made_[found->second] == held ? found->second : kNone;
}

void Lesson::add_result(const ModelCall& call, const at::Tensor& result) {
  Script::Result& noted = script_->results.emplace_back();
  result_edges_.emplace_back();
  const auto input = std::ranges::find_if(call.inputs, [&](const at::Tensor& each) { return each.is_same(result); });
  if (input != call.inputs.end()) {
    noted.input = input - call.inputs.begin();
    return;
  }
  const std::optional<TensorModel> model = TensorModel::of(result);
  // Values that are yet to be computed cannot be compared with those of the next call.
  if (!model || (model->like.recipe && model->like.contents == Contents::known)) return set_flawed();
  noted.model = *model;
  noted.model.slot = slot_of(result);
  const auto taken = std::ranges::find(script_->forward.moves, noted.model.slot, &Move::slot);
  if (noted.model.slot != kNone) noted.taken = *taken;
  noted.is_differentiable = result.requires_grad();
  has_graph_ |= noted.is_differentiable;
  result_edges_.back() = id_of(result);
  if (noted.model.slot == kNone && model->like.bytes > 0) set_flawed();
  if (noted.is_differentiable && !made_node(result_edges_.back().first)) set_flawed();
  script_->result_sizes.insert(script_->result_sizes.end(), model->sizes.begin(), model->sizes.end());
  const bool has_values = model->like.contents < Contents::unknown && !model->sizes.empty();
  script_->can_be_resized &= model->fills_storage && !has_values && (!model->wrap || model->sizes.empty());
}

void Lesson::end_call(const ModelCall& call, std::span<const at::Tensor> results, std::shared_ptr<void> form,
                      std::uint64_t form_digest) {
  for (const at::Tensor& result : results) std::ignore = result.grad_fn();  // A view makes its node when asked.
  end_node_ = at::sequence_number::peek();
  script_->form = std::move(form);
  form_digest_ = form_digest;
  const std::vector<Allocation>& allocations = recorder().recording().allocations;
  write(script_->forward, recorder().recording().events.size());
  for (const at::Tensor& result : results) add_result(call, result);
  for (std::size_t index = 0; index < call.inputs.size(); ++index) {
    if (write_count(call.inputs[index]) != input_writes_[index]) set_flawed();
  }
  for (std::size_t index = 0; index < call.weights.size(); ++index) {
    if (gradients_before_[index] && !call.weights[index].grad().defined()) script_->cleared_gradients.push_back(index);
  }
  for (const auto& [allocation, slot] : live_slots_) {
    const Index original = allocations[allocation].copy_of;
    if (at::autocast::is_autocast_enabled(at::kCUDA) && original != kNone &&
        allocations[original].category == Category::parameters)
      script_->casts.push_back(slot);
  }
  std::ranges::sort(script_->casts);
  if (!has_graph_ && !blocks_left_behind().empty()) set_flawed();
}

std::vector<Slot> Lesson::blocks_left_behind() const {
  ska::flat_hash_set<Slot> expected(script_->casts.begin(), script_->casts.end());
  for (const Script::Result& result : script_->results) expected.insert(result.model.slot);
  for (const Script::Gradient& gradient : script_->gradients) expected.insert(gradient.model.slot);
  std::vector<Slot> left;
  int replaced = tiny_blocks_freed_;
  for (const auto& [allocation, slot] : live_slots_) {
    if (!made_[slot].is_alive() || expected.count(slot) > 0) continue;
    if (script_->blocks[slot].requested_bytes > kTinyBytes || replaced-- <= 0) left.push_back(slot);
  }
  return left;
}

bool Lesson::lingers() const {
  return !flaw_ && std::ranges::any_of(script_->lingering, [&](Slot slot) { return made_[slot].is_alive(); });
}

bool Lesson::was_dropped() const {
  return std::ranges::none_of(live_slots_, [&](const auto& entry) { return made_[entry.second].is_alive(); });
}

std::vector<at::Tensor> Lesson::gradients() const {
  std::vector<at::Tensor> found;
  for (const auto& weak : weights_) {
    const auto weight = weak.lock();
    found.push_back(weight ? weight->grad() : at::Tensor());
  }
  return found;
}

void Lesson::note_entry(const torch::autograd::Edge& edge) {
  if (!is_reached()) {
    script_->backward.emplace();
    // The places of the blocks that are gone may have been taken by others.
    for (Held& input : inputs_) input = input.is_alive() ? input : Held();
    for (auto entry = live_slots_.begin(); entry != live_slots_.end();)
      entry = made_[entry->second].is_alive() ? std::next(entry) : decltype(entry)(live_slots_.erase(entry));
    gradients_before_.clear();
    for (const at::Tensor& gradient : gradients())
      gradients_before_.push_back(gradient.defined() ? std::optional(Held::of(gradient)) : std::nullopt);
  }
  const auto result = std::ranges::find(result_edges_, id_of(edge));
  if (result == result_edges_.end()) return set_flawed();
  script_->results[result - result_edges_.begin()].gets_gradient = true;
}

void Lesson::note_exit(const torch::autograd::Edge& edge) {
  const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(edge.function.get());
  if (const auto input = std::ranges::find(input_edges_, id_of(edge)); input != input_edges_.end()) {
    script_->inputs[input - input_edges_.begin()].gets_gradient = true;
  } else if (leaf != nullptr) {
    own_leaves_.insert(leaf->variable.unsafeGetTensorImpl());
    if (slot_of(leaf->variable) != kNone) note_keeping_node();
  } else {
    set_flawed();
  }
}

void Lesson::add_backward_events(std::size_t end) {
  if (script_->backward) write(*script_->backward, end);
}

void Lesson::add_gradient(std::size_t weight, const at::Tensor& gradient) {
  std::optional<TensorModel> model = TensorModel::of(gradient);
  if (!model) return set_flawed(true);
  model->slot = slot_of(gradient);
  model->like.contents = Contents::unknown;
  model->like.values = {};
  model->like.recipe = nullptr;
  Script::Gradient& noted =
      script_->gradients.emplace_back(Script::Gradient{weight, *model, gradients_before_[weight].has_value()});
  const Held held = Held::of(gradient);
  if (model->slot != kNone) {
    script_->blocks[model->slot] = recorder().recording().allocations[held.allocation];  // It has its label by now.
  } else if (held.serial < chronicle_.first_serial_of_backward) {
    noted.lasting_storage = local_part(gradient).storage().getWeakStorageImpl();
  }
}

void Lesson::end_backward(const ska::flat_hash_set<const c10::TensorImpl*>& leaves) {
  const std::vector<at::Tensor> now = gradients();
  for (std::size_t index = 0; index < now.size(); ++index) {
    const c10::TensorImpl* weight = weights_[index]._unsafe_get_target();
    // A sharded weight gets its gradient from a hook, and not along any edge.
    const bool is_own = own_leaves_.count(weight) > 0 || leaves.count(weight) == 0;
    if (is_own && now[index].defined() && gradients_before_[index] != Held::of(now[index]))
      add_gradient(index, now[index]);
  }
  script_->lingering = blocks_left_behind();
  if (!script_->lingering.empty() && !may_linger_) set_flawed(true);
}

void Lesson::report(steps::Repeats& repeats) {
  Script& script = *script_;
  if (flaw_) {
    // Wrappers that communicate count on hearing from each of their layers.
    flaw_->allows_descent = !script.forward.communicates && !(script.backward && script.backward->communicates);
    return repeats.reject(key_, *flaw_);
  }
  // Its first backward pass may yet come.
  if (has_graph_ && !script.backward && expects_backward_) return;
  std::uint64_t hash = form_digest_;
  for (const Tape* tape : {&script.forward, script.backward ? &*script.backward : nullptr}) {
    if (tape == nullptr) continue;
    for (const Move& move : tape->moves) {
      // How the blocks of others are freed changes with which of them were skipped.
      if (move.kind <= Move::Kind::free) hash = steps::mix(steps::mix(hash, move.slot), move.bytes);
    }
    script.operations += tape->operations;
    script.seconds += tape->device_seconds;
  }
  for (const Script::Result& each : script.results)
    hash = steps::mix(steps::mix(hash, each.model.digest()), each.gets_gradient ? 1 : 0);
  mark_passing_blocks(script.forward, script.blocks.size());
  if (script.backward) mark_passing_blocks(*script.backward, script.blocks.size());
  for (Allocation& block : script.blocks) block.copy_of = block.copied_to = kNone;
  script.digest = steps::mix(hash, script.operations);
  repeats.learn(key_, script_);
}

}  // namespace dryfit::device
