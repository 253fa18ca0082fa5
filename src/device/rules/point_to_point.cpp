// send and recv. The other rank runs in a process of its own, and its message gives the size and any known values.

#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "device/dispatch/execute.h"
#include "device/rules/rules.h"
#include "device/session.h"
#include "dryfit/kernel.h"

namespace dryfit::device {
namespace {

/// A message on its way. Each peer and direction has a stream of its own, so no transfer holds up another.
class Transfer final : public c10d::Work {
 public:
  Transfer(const Call& call, Channel::Kind kind) : tensor_(call.tensors("tensors").at(0)), kind_(kind) {
    Peers& peers = session().peers();
    const Group& group = peers.group(call.named("process_group").toCustomClass<c10d::ProcessGroup>());
    const std::int64_t place = call.integer("dst|src");
    TORCH_CHECK_VALUE(place >= 0 && place < std::ssize(group.ranks), "The group has ", group.ranks.size(),
                      " ranks, so it has no rank ", place, " to exchange a message with.");
    peer_ = group.ranks[place];
    const std::int64_t own = session().job().rank;
    const auto [from, to] = sends() ? std::pair(own, peer_) : std::pair(peer_, own);
    const std::int64_t tag = tensor_.is_cuda() ? 0 : call.integer("tag");  // NCCL has no tags.
    const std::string name = fmt::format("{} to {} in {}, tag {}", from, to, group.name, tag);
    TORCH_CHECK_NOT_IMPLEMENTED(from != to, "dryfit does not model a rank that sends to itself. Copy the tensor.");
    turn_ = peers.next_turn({name, kind, peer_});
    peers.exchanges_messages = peers.keeps_step = true;
    if (peers.mailbox) {
      want_ranks({peer_});
      if (sends()) peers.mailbox->post(turn_.key, message_of({tensor_}));
    } else {
      recorder().assume_throughout(
          "No other rank ran, so what recv gives is unknown, and the time leaves out waiting for it. 'dryfit run' "
          "starts them.");
    }
    if (!sends() && tensor_.is_cuda()) deliver(tensor_, {}, Contents::unknown);
    if (tensor_.is_cuda() && !Unrecorded::active()) issue(name);
  }

  bool isCompleted() override {
    finish();
    return true;
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    finish();
    const DeviceLock lock;
    if (end_ && Session::current() != nullptr) streams().wait(Streams::current(), *end_);
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait({});
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(std::vector{tensor_});
    return future;
  }

 private:
  [[nodiscard]] bool sends() const { return kind_ == Channel::Kind::send; }

  void issue(const std::string& channel) {
    const Job& job = session().job();
    Kernel kernel{.name = sends() ? "send" : "recv",
                  .work = {.kind = KernelKind::collective,
                           .link_bytes = static_cast<double>(tensor_.nbytes()),
                           .ranks = 2,
                           .nodes = job.rank / job.gpus_per_node == peer_ / job.gpus_per_node ? 1 : 2}};
    session().outside().connect({fmt::format("with {}", peer_), 2, kernel.work.nodes}, Communicators::Use::one_peer);
    (sends() ? kernel.reads : kernel.writes).push_back(tensor_);
    signature_ = signature_of(kernel);
    stream_ = streams().of_group(channel);
    if (const VirtualStorage* storage = storage_of(tensor_)) current_device().record_stream(*storage, stream_);
    ready_ = streams().mark(Streams::current());
    recorder().assume_throughout(
        "A send starts as soon as its tensor is ready, without waiting for the recv. The times of both are "
        "unvalidated. The script's own clock leaves out its waits for other ranks.");
    if (sends()) launch();
  }

  void launch() {
    streams().wait(stream_, ready_);
    streams().meet(stream_, turn_.channel, turn_.number);
    streams().run(signature_, stream_);
    end_ = streams().mark(stream_);
  }

  // A recv is recorded only when it is waited for. Its rank may first have to send what the other one is waiting for.
  void finish() {
    const DeviceLock lock;
    if (std::exchange(is_finished_, true) || sends() || Session::current() == nullptr) return;
    receive_into(tensor_);
    if (signature_ != kNone) launch();
  }

  void receive_into(const at::Tensor& tensor) const {
    std::optional<Mailbox>& mailbox = session().peers().mailbox;
    if (!mailbox) {
      deliver(tensor, {}, Contents::unknown);
      return;
    }
    const std::int64_t own = session().job().rank;
    const std::optional<Message> message = mailbox->fetch(peer_, turn_.key, /*can_do_without=*/false);
    if (!message && mailbox->has_ended(peer_)) mailbox->link().leave_with(peer_);
    TORCH_CHECK(message, "Rank ", own, " waits for a message that rank ", peer_, " never sends, because that rank ",
                mailbox->has_ended(peer_) ? "has finished" : "is waiting too",
                ". A real run would hang. Match each recv with a send.");
    TORCH_CHECK(std::cmp_equal(message->bytes, tensor.nbytes()), "Rank ", peer_, " sends ", message->bytes,
                " bytes where rank ", own, " receives ", tensor.nbytes(), ", as ", tensor.scalar_type(), " ",
                tensor.sizes(), ". A real run would hang or read garbage. Give both the same shape and dtype.");
    deliver(tensor, values_in(*message, tensor.scalar_type()), message->contents);
  }

  at::Tensor tensor_;  ///< NCCL's Work holds it too, for as long as it lives.
  Channel::Kind kind_;
  bool is_finished_ = false;
  std::int64_t peer_ = 0;
  Turn turn_;
  Index signature_ = kNone;
  Index stream_ = 0;
  std::int64_t ready_ = 0;
  std::optional<std::int64_t> end_;
};

void refuse_any_source(Call& /*call*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "dryfit cannot tell which rank a recv from any source would hear. Give it src.");
}

}  // namespace

void add_point_to_point_rules(RuleTable& table) {
  for (const auto& [name, kind] :
       {std::pair("c10d::send", Channel::Kind::send), std::pair("c10d::recv_", Channel::Kind::receive)}) {
    const auto run = [kind](Call& call) {
      call.decomposed();
      call.result(c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<Transfer>(call, kind)));
    };
    table.add({name}, {.run = run, .kind = KernelKind::collective, .mixes_devices = true});
  }
  table.add({"c10d::recv_any_source_"}, {.run = refuse_any_source, .mixes_devices = true});
}

}  // namespace dryfit::device
