#include "device/following/stand_in.h"

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>

#include "compat/autograd.h"
#include "device/session.h"

namespace dryfit::device {
namespace {

using torch::autograd::variable_list;

class Playing {
 public:
  explicit Playing(Backstage& backstage) : backstage_(backstage) { backstage_.is_playing = true; }
  Playing(const Playing&) = delete;
  Playing& operator=(const Playing&) = delete;
  ~Playing() { backstage_.is_playing = false; }

 private:
  Backstage& backstage_;
};

class StandIn final : public torch::autograd::Node {
 public:
  StandIn(ModelCall call, std::shared_ptr<const Script> script, std::unique_ptr<Blocks> blocks, double time_factor,
          const std::shared_ptr<Backstage>& backstage)
      : Node(torch::autograd::collect_next_edges(differentiated(call, *script))),
        key_(std::move(call.key)),
        weights_(std::move(call.weights)),
        script_(std::move(script)),
        blocks_(std::move(blocks)),
        time_factor_(time_factor),
        backstage_(backstage) {
    if (backstage->coaster.is_coasting()) {
      forward_ =
          std::make_shared<std::function<void()>>([this] { blocks_->play(script_->forward, [](const Move&) {}); });
      backstage->coaster.put_off(forward_);
    }
    for (std::size_t index = 0; index < call.inputs.size(); ++index) {
      const at::Tensor& input = call.inputs[index];
      saved_inputs_.push_back(script_->inputs[index].is_saved ? local_part(input).storage() : c10::Storage());
      if (script_->inputs[index].gets_gradient)
        input_models_.emplace_back(script_->inputs[index].bytes, gradient_model(input));
    }
  }

  [[nodiscard]] std::string name() const override { return kStandInName; }

  variable_list apply(variable_list&& given) override {
    const DeviceLock lock;
    variable_list gradients = std::move(given);
    TORCH_CHECK(script_->backward, "dryfit skipped a call of a model that no backward pass had reached before.");
    const std::shared_ptr<Backstage> backstage = backstage_.lock();
    TORCH_CHECK(backstage, "The virtual GPU has closed. Use its tensors only while it is open.");
    if (!is_as_learned(gradients)) backstage->note_surprise(key_);
    const Playing playing(*backstage);
    pass_time_of(*script_->backward, time_factor_);
    Coaster& coaster = backstage->coaster;
    if (coaster.is_coasting() && !(forward_ && coaster.restore_gradients(*script_, weights_))) coaster.wake();
    forward_.reset();
    if (coaster.is_coasting()) {
      gradients.clear();
      return finish(/*gives_gradients=*/false);
    }
    for (const Script::Gradient& each : script_->gradients) {
      // It would be added to the one that is there.
      if (each.model.slot != kNone && !each.replaces && weights_[each.weight].grad().defined())
        blocks_->make_brief(each.model.slot);
    }
    blocks_->play(*script_->backward, [&](const Move& move) {
      if (move.kind == Move::Kind::free_input) saved_inputs_[move.slot] = {};
      if (move.kind != Move::Kind::free_other) return;
      const auto gradient = std::ranges::find_if(gradients, [&](const at::Tensor& each) {
        return storage_of(each) != nullptr && storage_of(each)->bytes == move.bytes;
      });
      if (gradient != gradients.end()) gradient->reset();
    });
    gradients.clear();
    return finish(/*gives_gradients=*/true);
  }

 private:
  static variable_list differentiated(const ModelCall& call, const Script& script) {
    variable_list inputs;
    for (std::size_t index = 0; index < call.inputs.size(); ++index) {
      if (script.inputs[index].gets_gradient) inputs.push_back(call.inputs[index]);
    }
    return inputs;
  }

  static TensorModel gradient_model(const at::Tensor& input) {
    TensorModel model{.dtype = input.scalar_type(), .sizes = at::DimVector(input.sizes())};
    model.strides =
        input.is_non_overlapping_and_dense() ? at::DimVector(input.strides()) : c10::contiguous_strides(input.sizes());
    model.card = card_at(input.device().index());
    model.like.bytes = input.numel() * input.element_size();
    model.like.contents = Contents::unknown;
    return model;
  }

  [[nodiscard]] bool is_as_learned(const variable_list& gradients) const {
    const auto* wanted = torch::autograd::get_current_graph_task_exec_info();
    if (torch::autograd::get_current_graph_task_keep_graph() || (wanted != nullptr && !wanted->empty())) return false;
    auto gradient = gradients.begin();
    for (const Script::Result& result : script_->results) {
      if (result.is_differentiable && (gradient++)->defined() && !result.gets_gradient) return false;
    }
    return true;
  }

  // What is still held is freed before any gradient that has no block takes a new one.
  variable_list finish(bool gives_gradients) {
    const auto given = std::span(script_->gradients).first(gives_gradients ? script_->gradients.size() : 0);
    std::vector<c10::Storage> storages;
    storages.reserve(given.size() + input_models_.size());
    for (const Script::Gradient& each : given) {
      const TensorModel& model = each.model;
      storages.push_back(model.slot != kNone    ? blocks_->share(model.slot, model.like)
                         : each.lasting_storage ? c10::Storage(each.lasting_storage->lock())
                                                : c10::Storage());
    }
    for (const auto& [learned_bytes, model] : input_models_) {
      const Slot slot = learned_bytes >= model.like.bytes ? blocks_->find(learned_bytes) : kNone;
      storages.push_back(slot != kNone ? blocks_->share(slot, model.like) : c10::Storage());
    }
    for (const Slot slot : script_->lingering) lingering_.push_back(blocks_->share(slot, {}));
    blocks_->clear();
    std::ranges::fill(saved_inputs_, c10::Storage());
    auto storage = storages.begin();
    for (const Script::Gradient& each : given) {
      at::Tensor& gradient = weights_[each.weight].mutable_grad();
      if (each.replaces || !gradient.defined()) gradient = each.model.make(std::move(*storage));
      ++storage;
    }
    variable_list of_inputs;
    for (const auto& [learned_bytes, model] : input_models_) of_inputs.push_back(model.make(std::move(*storage++)));
    return of_inputs;
  }

  steps::CallKey key_;
  std::vector<at::Tensor> weights_;
  std::shared_ptr<const Script> script_;
  std::unique_ptr<Blocks> blocks_;  // After `script_`, which it refers to.
  double time_factor_;
  std::weak_ptr<Backstage> backstage_;
  Coaster::PutOff forward_;
  std::vector<c10::Storage> saved_inputs_;
  std::vector<c10::Storage> lingering_;
  std::vector<std::pair<std::int64_t, TensorModel>> input_models_;
};

/// The sizes of each result, where they are not the learned ones.
std::vector<std::optional<c10::IntArrayRef>> sizes_of_results(const Script& script,
                                                              const steps::Repeats::Choice& choice) {
  std::vector<std::optional<c10::IntArrayRef>> sizes(script.results.size());
  std::size_t next = 0;
  for (std::size_t index = 0; index < sizes.size() && choice.result_sizes; ++index) {
    const std::size_t dimensions = script.results[index].model.sizes.size();
    if (dimensions > 0) sizes[index] = c10::IntArrayRef(*choice.result_sizes).slice(next, dimensions);
    next += dimensions;
  }
  return sizes;
}

}  // namespace

std::vector<at::Tensor> stand_in_for(ModelCall call, const steps::Repeats::Choice& choice,
                                     const std::shared_ptr<Backstage>& backstage) {
  const Playing playing(*backstage);
  Coaster& coaster = backstage->coaster;
  auto script = std::static_pointer_cast<const Script>(choice.learned);
  auto blocks = std::make_unique<Blocks>(script->blocks);
  const auto sizes = sizes_of_results(*script, choice);
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    const TensorModel& model = script->results[index].model;
    const auto& own = sizes[index];
    if (own)
      blocks->resize(model.slot,
                     c10::multiply_integers(*own) * static_cast<std::int64_t>(c10::elementSize(model.dtype)));
  }
  for (const Script::Result& result : script->results) {
    if (coaster.is_coasting() && result.model.slot != kNone) recorder().before_request(result.taken.bytes);
  }
  bool has_cleared = false;
  const auto clear_gradients = [&](const Move& /*move*/) {
    if (std::exchange(has_cleared, true)) return;
    for (const std::size_t weight : script->cleared_gradients) coaster.park_gradient(call.weights[weight]);
  };
  const bool coasts = coaster.is_coasting();
  if (!coasts) blocks->play(script->forward, clear_gradients);
  clear_gradients({});
  pass_time_of(script->forward, choice.time_factor);

  std::vector<at::Tensor> results;
  variable_list differentiable;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    const Script::Result& result = script->results[index];
    const TensorModel& model = result.model;
    c10::Storage storage;
    if (model.slot != kNone)
      storage = coasts ? blocks->take_early(result.taken, model.like) : blocks->share(model.slot, model.like);
    results.push_back(result.input ? call.inputs[*result.input] : model.make(std::move(storage), sizes[index]));
    if (result.is_differentiable) differentiable.push_back(results.back());
  }
  for (const Script::Result& result : script->results) {
    if (result.model.slot != kNone && !result.is_saved) blocks->release(result.model.slot);
  }
  for (const Slot slot : script->casts) backstage->casts.push_back(blocks->share(slot, {}));
  if (differentiable.empty()) return results;
  torch::autograd::set_history(
      differentiable,
      compat::make_node<StandIn>(std::move(call), std::move(script), std::move(blocks), choice.time_factor, backstage));
  return results;
}

}  // namespace dryfit::device
