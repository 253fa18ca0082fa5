#include "device/following/skipper.h"

#include <ATen/ATen.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "device/dispatch/shapes.h"
#include "device/rules/rules.h"
#include "device/session.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

using steps::Action;
using steps::mix;

/// Whether something else watches each operation, as checkpointing, vmap and a graph's capture do.
bool is_watched() {
  constexpr c10::DispatchKeySet kWatchers({c10::DispatchKey::FuncTorchDynamicLayerFrontMode, c10::DispatchKey::Tracer});
  return in_backward() || Unrecorded::active() || streams().is_capturing() || streams().is_rehearsing() ||
         current_device().pools().current() != 0 || c10::impl::TorchDispatchModeTLS::any_modes_set() ||
         c10::impl::tls_local_dispatch_key_set().included_.has_any(kWatchers) ||
         at::SavedTensorDefaultHooks::get_hooks().has_value();
}

/// The switches that decide which kernels run.
std::uint64_t with_switches(std::uint64_t hash) {
  const at::Context& context = at::globalContext();
  for (const bool flag : {at::autocast::is_autocast_cache_enabled(), matmul_allows_tf32(), context.benchmarkCuDNN(),
                          context.userEnabledCuDNN(), context.deterministicAlgorithms(), context.userEnabledFlashSDP(),
                          context.userEnabledMemEfficientSDP(), context.userEnabledCuDNNSDP()})
    hash = mix(hash, flag ? 1 : 0);
  hash = mix(mix(hash, c10::impl::tls_local_dispatch_key_set().excluded_.raw_repr()), Streams::current());
  return mix(hash, static_cast<std::uint64_t>(at::autocast::get_autocast_dtype(at::kCUDA)));
}

}  // namespace

Skipper::Skipper(std::shared_ptr<Chronicle> chronicle)
    : chronicle_(std::move(chronicle)), repeats_(session().job().world_size == 1) {}

std::optional<Action> Skipper::settled(const steps::Caller& caller) const {
  const DeviceLock lock;
  return is_watched() ? Action::run : repeats_.settled(caller);
}

// A mask's values may choose a kernel, and lengths may set sizes. So what a call can learn of them is in its key.
void Skipper::complete(ModelCall& call) {
  steps::CallKey& key = call.key;
  const bool autocasts = at::autocast::is_autocast_enabled(at::kCUDA);
  key.kind = mix(with_switches(key.kind), autocasts && cast_owners_.contains(key.caller.owner) ? 1 : 0);
  const auto known = reads_.find(key.caller.place);
  const Reads reads = known == reads_.end() ? Reads::nothing : known->second;
  for (const at::Tensor& input : call.inputs) {
    const bool is_read =
        input.is_cpu() ? input.numel() <= kMostFloats : reads != Reads::nothing && storage_of(input) != nullptr;
    std::int64_t all = 0;
    std::int64_t sum = 0;
    if (is_read && input.layout() == c10::kStrided && c10::isIntegralType(input.scalar_type(), true) &&
        computed_contents_of(input) <= Contents::drawn) {
      const PlainDispatch plain;
      const at::Tensor values = values_of(input);
      all = values.all().item<bool>() ? 2 : 1;
      sum = input.is_cpu() || reads == Reads::numbers ? values.sum().item<std::int64_t>() + 1 : 0;
    }
    key.numbers.insert(key.numbers.end(), {all, sum});
  }
}

Skipper::Outcome Skipper::begin_call(ModelCall& call) {
  constexpr std::size_t kMostWaiting = 4096;
  const DeviceLock lock;
  if (!recorder().before_request) {
    recorder().before_request = [weak = weak_from_this()](std::int64_t bytes) {
      const auto self = weak.lock();
      if (self && !self->is_playing) self->coaster.note(bytes);
      if (self) self->coaster.check_request(current_device(), bytes, self->chronicle_->peak_bytes());
    };
  }
  if (!waiting_.empty() && (waiting_.size() > kMostWaiting || waiting_.front()->was_dropped())) {
    if (waiting_.front()->was_dropped()) waiting_.front()->report(repeats_);
    waiting_.pop_front();
  }
  conclude_lingering();
  complete(call);
  const std::uint64_t owner = call.key.caller.owner;
  const steps::Repeats::Choice choice = repeats_.choose(call.key, chronicle_->room_bytes());
  const bool autocasts = at::autocast::is_autocast_enabled(at::kCUDA);
  if (choice.action == Action::skip) {
    const auto& script = static_cast<const Script&>(*choice.learned);
    const bool meets = !script.forward.channels.empty() || (script.backward && !script.backward->channels.empty());
    if (meets && session().peers().keeps_step) return {Action::run};
    if (choice.result_sizes) coaster.wake();
    coaster.note(script.digest);
    coaster.note_moves(script.forward.moves.size() + (script.backward ? script.backward->moves.size() : 0));
    if (autocasts) cast_owners_.try_emplace(owner, !script.casts.empty());
    chronicle_->note_skip(choice.result_sizes.has_value());
    for (const at::Tensor& input : call.inputs) {
      if (!input.requires_grad()) session().owner().label(input, Category::inputs);
    }
    return {Action::skip, stand_in_for(std::move(call), choice, shared_from_this()), script.form};
  }
  coaster.wake();
  if (choice.is_new) chronicle_->note_novelty();
  // The casts that a skipped call stood in for are about to be really made.
  if (autocasts && std::exchange(cast_owners_[owner], false)) {
    casts.clear();
    return {Action::run};
  }
  numbers_read_before_ = session().known_numbers_read;
  open_ = std::make_unique<Lesson>(call, *chronicle_);
  return {Action::learn};
}

void Skipper::end_call(const ModelCall& call, std::span<const at::Tensor> results, std::shared_ptr<void> form,
                       std::uint64_t form_digest) {
  const DeviceLock lock;
  std::unique_ptr<Lesson> lesson = std::move(open_);
  lesson->end_call(call, results, std::move(form), form_digest);
  if (lesson->script().forward.waits) {
    Reads& reads = reads_[lesson->key().caller.place];
    reads = std::max(reads, session().known_numbers_read > numbers_read_before_ ? Reads::numbers : Reads::flags);
  }
  if (lesson->awaits_backward()) {
    waiting_.push_back(std::move(lesson));
  } else {
    lesson->report(repeats_);
  }
}

void Skipper::reject_call() {
  const DeviceLock lock;
  if (const std::unique_ptr<Lesson> lesson = std::move(open_)) {
    lesson->set_flawed();
    lesson->report(repeats_);
  }
}

Lesson* Skipper::lesson_of(std::uint64_t node) {
  const auto after = std::ranges::upper_bound(waiting_, node, {}, &Lesson::first_node);
  return after != waiting_.begin() && (*std::prev(after))->made_node(node) ? std::prev(after)->get() : nullptr;
}

void Skipper::begin_backward(std::span<const at::Tensor> roots, bool is_plain) {
  const DeviceLock lock;
  // A call may take gradients for its own use, as a loss that works in chunks does.
  if (open_ && is_plain) open_->set_flawed();
  if (waiting_.empty() || open_) return;
  ska::flat_hash_set<const torch::autograd::Node*> seen;
  std::vector<const torch::autograd::Node*> next;
  const auto follow = [&](Lesson* from, const torch::autograd::Edge& edge) {
    if (!edge.is_valid()) return;
    Lesson* const to = lesson_of(edge.function->sequence_nr());
    if (to != from && to != nullptr) to->note_entry(edge);
    if (to != from && from != nullptr) from->note_exit(edge);
    const torch::autograd::Node& node = *edge.function;
    if (to != nullptr && std::string_view(typeid(node).name()).ends_with("PyNodeE")) to->note_keeping_node();
    if (seen.insert(edge.function.get()).second) next.push_back(edge.function.get());
  };
  for (const at::Tensor& root : roots) {
    if (root.grad_fn()) follow(nullptr, torch::autograd::impl::gradient_edge(root));
  }
  leaves_.clear();
  while (!next.empty()) {
    const torch::autograd::Node* node = next.back();
    next.pop_back();
    if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node))
      leaves_.insert(leaf->variable.unsafeGetTensorImpl());
    for (const torch::autograd::Edge& edge : node->next_edges()) follow(lesson_of(node->sequence_nr()), edge);
  }
  if (!is_plain) return end_backward(false);
  chronicle_->begin_backward();
  recorder().nodes.emplace();
}

void Skipper::conclude(const std::function<bool(Lesson&)>& is_over) {
  std::erase_if(waiting_, [&](std::unique_ptr<Lesson>& lesson) {
    if (!is_over(*lesson)) return false;
    surprises_.erase(lesson->key().caller.place);
    lesson->lingers() ? lingering_.push_back(std::move(lesson)) : lesson->report(repeats_);
    return true;
  });
}

// A script's variable keeps a graph until the next call has returned. What outlasts that is held by something else.
void Skipper::conclude_lingering() {
  constexpr std::size_t kMostLingering = 3;
  while (!lingering_.empty() && (!lingering_.front()->lingers() || lingering_.size() > kMostLingering)) {
    if (lingering_.front()->lingers()) lingering_.front()->set_flawed(true);
    lingering_.front()->report(repeats_);
    lingering_.pop_front();
  }
}

// The engine runs each call's nodes together. Those that it makes on the way, and those that add up a weight's
// gradient, belong to the call that is running, and so do the callbacks at the end.
void Skipper::end_backward(bool is_plain) {
  const DeviceLock lock;
  if (open_) return;
  Lesson* running = nullptr;
  Lesson* last = nullptr;
  const auto give_events = [&](Lesson* lesson, std::size_t end) {
    lesson != nullptr && lesson->is_reached() ? lesson->add_backward_events(end) : void(chronicle_->catch_up(end));
  };
  if (const auto nodes = std::exchange(recorder().nodes, std::nullopt); nodes && is_plain) {
    for (const auto& [event, node] : *nodes) {
      give_events(running, event);
      if (node && *node < chronicle_->first_node_of_backward) running = lesson_of(*node);
      if (running != nullptr) last = running;
    }
    const bool ends_in_callbacks = !nodes->empty() && !nodes->back().node;
    give_events(ends_in_callbacks ? last : running, recorder().recording().events.size());
  }
  conclude([&](Lesson& lesson) {
    if (lesson.is_reached()) is_plain ? lesson.end_backward(leaves_) : lesson.set_flawed();
    return lesson.is_reached();
  });
}

void Skipper::wake() {
  const DeviceLock lock;
  coaster.wake();
}

void Skipper::clear_casts() {
  const DeviceLock lock;
  casts.clear();
  cast_owners_.clear();
}

void Skipper::end_step() {
  const DeviceLock lock;
  if (open_) open_->set_flawed();
  conclude(&Lesson::was_dropped);
  const AllocatorStats& stats = current_device().allocator().stats();
  coaster.end_step(stats.requested_bytes.all.current, stats.reserved_bytes.all.current);
  repeats_.end_step(chronicle_->is_before_last_step());
}

void Skipper::note_surprise(const steps::CallKey& key) {
  coaster.wake();
  repeats_.distrust(key);
  surprises_.insert(key.caller.place);
}

}  // namespace dryfit::device
