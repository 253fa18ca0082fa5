// torch.distributed's collectives, as NCCL runs them. Ranks that are not running are taken to be like this one.

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "device/dispatch/execute.h"
#include "device/dispatch/shapes.h"
#include "device/rules/exchange.h"
#include "device/rules/rules.h"
#include "device/session.h"
#include "device/values/bounds.h"
#include "device/values/reads.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

/// A collective in flight. As with NCCL, it keeps its tensors until someone has waited for it.
class VirtualWork final : public c10d::Work {
 public:
  VirtualWork(std::vector<at::Tensor> outputs, std::vector<at::Tensor> held, std::optional<std::int64_t> end)
      : outputs_(std::move(outputs)), held_(std::move(held)), end_(end) {}

  bool isCompleted() override { return true; }
  std::vector<at::Tensor> result() override { return outputs_; }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    wait_for(end_);
    held_.clear();
    c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::reclaim_copy(this));
    return true;
  }

  // DDP takes a future for each bucket of gradients, and waits for them all when backward ends.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    if (in_backward()) {
      torch::autograd::Engine::get_default_engine().queue_callback([end = end_] { wait_for(end); });
      label_buckets();
    } else {
      wait_for(end_);
    }
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

 private:
  void label_buckets() const {
    const DeviceLock lock;
    for (const at::Tensor& tensor : outputs_) {
      if (const VirtualStorage* storage = storage_of(tensor)) current_device().label(*storage, Category::workspace);
    }
  }

  static void wait_for(std::optional<std::int64_t> end) {
    const DeviceLock lock;
    if (end && Session::current() != nullptr) streams().wait(Streams::current(), *end);
  }

  std::vector<at::Tensor> outputs_;
  std::vector<at::Tensor> held_;
  std::optional<std::int64_t> end_;
};

void flatten_into(std::vector<at::Tensor>& tensors, const c10::IValue& value) {
  if (value.isTensor()) tensors.push_back(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& element : value.toListRef()) flatten_into(tensors, element);
}

double total_bytes(const std::vector<at::Tensor>& tensors) {
  double bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += static_cast<double>(tensor.nbytes());
  return bytes;
}

constexpr auto kOutputs = "output_tensors|output_tensor|output_lists|outputs|output|tensors|tensor";
constexpr auto kInputs = "input_tensors|input_tensor|input_list|inputs|input|tensors|tensor";

class Collective {
 public:
  Collective(Call& call, Pattern pattern)
      : call_(call), pattern_(pattern), group_(call.named("process_group").toCustomClass<c10d::ProcessGroup>()) {
    flatten_into(outputs_, call.argument(kOutputs));
    flatten_into(inputs_, call.argument(kInputs));
    held_ = inputs_;
    Peers& peers = session().peers();
    if (peers.mailbox && group_->getSize() > 1) turn_ = peers.next_turn({peers.group(group_).name});
  }

  void run() {
    const bool has_values = pattern_ == Pattern::barrier || hear_from_others();
    for (std::size_t index = 0; index < outputs_.size() && !has_values; ++index) give_values(index);
    call_.decomposed();
    const bool on_gpu =
        std::ranges::any_of(inputs_, &at::Tensor::is_cuda) || std::ranges::any_of(outputs_, &at::Tensor::is_cuda);
    if (on_gpu) connect();
    if (on_gpu) take_nccls_buffer();
    const auto work =
        c10::make_intrusive<VirtualWork>(outputs_, held_, on_gpu && !Unrecorded::active() ? launch() : std::nullopt);
    if (call_.invocation().operation.handle.schema().returns().size() == 2) call_.result(call_.argument(kOutputs));
    call_.result(c10::intrusive_ptr<c10d::Work>(work));
  }

 private:
  [[nodiscard]] bool hear_from_others() const {
    return turn_ && exchange_values({call_, pattern_, session().peers().group(group_), *turn_, inputs_, outputs_});
  }

  void connect() const {
    using enum Communicators::Use;
    const Group& group = session().peers().group(group_);
    const bool is_pairwise =
        pattern_ == Pattern::all_to_all || pattern_ == Pattern::scatter || call_.name() == "gather_";
    const bool reduces_all = pattern_ == Pattern::all_reduce || pattern_ == Pattern::barrier;
    const Communicators::Use use = reduces_all ? all_reduce : ring;
    session().outside().connect({group.name, std::ssize(group.ranks), group.nodes}, is_pairwise ? every_peer : use);
  }

  // NCCL gathers into one flat tensor, and scatters from one. A list of equal tensors is copied through such a buffer,
  // and unequal ones are sent one by one.
  void take_nccls_buffer() {
    if (pattern_ == Pattern::barrier) held_.push_back(make_tensor({1}, at::kFloat));
    if (call_.name() != "allgather_" && call_.name() != "reduce_scatter_") return;
    const std::vector<at::Tensor>& list = pattern_ == Pattern::gather ? outputs_ : inputs_;
    if (!std::ranges::all_of(list, [&](const at::Tensor& each) { return each.sizes() == list[0].sizes(); })) return;
    held_.push_back(make_tensor({std::ssize(list), list.at(0).numel()}, list[0].scalar_type()));
    current_device().label(*storage_of(held_.back()), Category::workspace);
  }

  [[nodiscard]] at::Tensor reduced(const at::Tensor& values) const {
    using Op = c10d::ReduceOp;
    const Op::RedOpType op = call_.named("reduce_op").toCustomClass<Op>()->op_;
    const int ranks = group_->getSize();
    if (op == Op::SUM && values.scalar_type() != at::kBool) return values * ranks;
    if (op == Op::PRODUCT) return values.pow(ranks);
    return op == Op::BXOR && ranks % 2 == 0 ? at::zeros_like(values) : values;
  }

  // A list holds one tensor per rank, or several flat tensors that are handled side by side.
  [[nodiscard]] const at::Tensor& source_of(std::size_t output) const {
    if (pattern_ == Pattern::all_to_all && inputs_.size() > 1) return inputs_.at(group_->getRank());
    if (inputs_.size() <= outputs_.size()) return inputs_[output * inputs_.size() / outputs_.size()];
    return inputs_.at((output * group_->getSize()) + group_->getRank());
  }

  [[nodiscard]] at::Tensor received(const at::Tensor& source, const at::Tensor& output) const {
    at::Tensor values = values_of(source).flatten();
    const bool takes_own_part =
        pattern_ == Pattern::reduce_scatter || (pattern_ == Pattern::all_to_all && inputs_.size() == 1);
    if (takes_own_part && values.numel() >= output.numel() &&
        (pattern_ == Pattern::all_to_all || values.numel() > output.numel())) {
      values = values.tensor_split(group_->getSize())[group_->getRank()];
    }
    if (!call_.named("reduce_op").isNone()) values = reduced(values);
    const std::int64_t repeats = ceil_div(output.numel(), std::max<std::int64_t>(values.numel(), 1));
    return values.repeat(repeats).narrow(0, 0, output.numel()).view(output.sizes());
  }

  // A whole broadcast buffer is taken to be the same on every rank. A few numbers more often fill a placeholder.
  [[nodiscard]] bool is_told_by_absent_root(const at::Tensor& output) const {
    constexpr std::int64_t kMostNumbers = 64;
    return call_.integer("root_rank") != group_->getRank() && output.numel() <= kMostNumbers;
  }

  // The others' values are as uncertain as this rank's, and the counts that it receives add up to no known total.
  [[nodiscard]] Bounds bounds_received(const at::Tensor& source) const {
    const Bounds own = stated_bounds_of(source);
    if (call_.named("reduce_op").isNone()) return {own.low, own.high};
    if (call_.named("reduce_op").toCustomClass<c10d::ReduceOp>()->op_ == c10d::ReduceOp::PRODUCT) return {};
    const PlainDispatch plain;
    const auto times = reduced(at::ones({}, at::kDouble)).item<double>();
    return as_type({own.low * times, own.high * times}, source.scalar_type());
  }

  void give_values(std::size_t index) const {
    const at::Tensor& output = outputs_[index];
    const bool broadcasts = pattern_ == Pattern::broadcast;
    if (output.numel() == 0 || (broadcasts && !is_told_by_absent_root(output))) return;
    if (inputs_.empty() || source_of(index).numel() == 0) {
      forget_values(output, std::nullopt);
      return;
    }
    const at::Tensor& source = source_of(index);
    const bool is_own = group_->getSize() == 1 || (pattern_ == Pattern::scatter && !inputs_.empty());
    if (output.is_cuda()) {
      const Bounds bounds = bounds_after_write(output, bounds_received(source));
      set_values(
          output, [&] { return received(source, output); },
          std::max(contents_of(source), is_own ? Contents::known : Contents::alike));
      storage_of(output)->bounds = bounds;
      return;
    }
    const at::Tensor values = [&] {
      const PlainDispatch plain;
      return received(source, output);
    }();
    const at::Tensor given = is_own ? values : note_read_from_absent_ranks(values).value_or(values);
    const PlainDispatch plain;
    output.copy_(given);
  }

  /// Records it, on the group's own stream if it is asynchronous. Returns the mark at its end in that case.
  std::optional<std::int64_t> launch() {
    Work& work = call_.work();
    work.ranks = group_->getSize();
    work.nodes = session().peers().group(group_).nodes;
    if (pattern_ == Pattern::all_reduce) work.form = KernelForm::all_reduce;
    if (pattern_ == Pattern::all_to_all) work.form = KernelForm::all_to_all;
    const double bytes = std::max(total_bytes(inputs_), total_bytes(outputs_));
    const double others = 1 - (1 / static_cast<double>(work.ranks));
    const bool sends_all = pattern_ == Pattern::broadcast || pattern_ == Pattern::reduce;
    work.link_bytes = bytes * (sends_all ? 1 : others) * (pattern_ == Pattern::all_reduce ? 2 : 1);
    recorder().assume_throughout("Collectives run on NCCL, over idle links, with every card linked to every other.",
                                 "idle links");
    const Index caller = Streams::current();
    const bool overlaps = call_.named("async_op").toBool();
    const Index stream = overlaps ? streams().of_group(group_->getGroupName()) : caller;
    if (overlaps) streams().wait(stream, streams().mark(caller));
    if (turn_) streams().meet(stream, turn_->channel, turn_->number);
    record(call_.invocation(), stream);
    if (pattern_ == Pattern::barrier) streams().synchronize(stream);
    return overlaps ? std::optional(streams().mark(stream)) : std::nullopt;
  }

  Call& call_;
  Pattern pattern_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  std::vector<at::Tensor> outputs_;
  std::vector<at::Tensor> inputs_;
  std::vector<at::Tensor> held_;  ///< Until someone waits for the collective.
  std::optional<Turn> turn_;      ///< Only where other ranks may be running.
};

}  // namespace

void add_collective_rules(RuleTable& table) {
  const auto add = [&](std::initializer_list<std::string_view> names, Pattern pattern) {
    table.add(names, {.run = [pattern](Call& call) { Collective(call, pattern).run(); },
                      .kind = KernelKind::collective,
                      .mixes_devices = true});
  };
  add({"c10d::allreduce_", "c10d::allreduce_coalesced_"}, Pattern::all_reduce);
  add({"c10d::reduce_"}, Pattern::reduce);
  add({"c10d::broadcast_"}, Pattern::broadcast);
  add({"c10d::allgather_", "c10d::_allgather_base_", "c10d::allgather_coalesced_",
       "c10d::allgather_into_tensor_coalesced_", "c10d::gather_"},
      Pattern::gather);
  add({"c10d::reduce_scatter_", "c10d::_reduce_scatter_base_", "c10d::reduce_scatter_tensor_coalesced_"},
      Pattern::reduce_scatter);
  add({"c10d::scatter_"}, Pattern::scatter);
  add({"c10d::alltoall_", "c10d::alltoall_base_"}, Pattern::all_to_all);
  add({"c10d::barrier"}, Pattern::barrier);
}

}  // namespace dryfit::device
