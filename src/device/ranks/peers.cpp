#include "device/ranks/peers.h"

#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <numeric>
#include <set>

#include "device/dispatch/shapes.h"
#include "device/session.h"
#include "device/values/host_tensors.h"
#include "device/values/values.h"
#include "dryfit/error.h"

namespace dryfit {
namespace device {

struct Peers::KnownGroup {
  c10::weak_intrusive_ptr<c10d::ProcessGroup> owner;  // Keeps its address from being reused.
  Group group;
};

Group& Peers::group(const c10::intrusive_ptr<c10d::ProcessGroup>& process_group) {
  if (const auto found = groups_.find(process_group.get()); found != groups_.end()) return found->second->group;
  Group group{.own_place = process_group->getRank()};
  if (const auto options = process_group->getBackend(c10::kCUDA)->getBackendOptions())
    group.ranks.assign(options->global_ranks_in_group.begin(), options->global_ranks_in_group.end());
  if (group.ranks.empty()) {  // The default group lists none.
    group.ranks.resize(process_group->getSize());
    std::iota(group.ranks.begin(), group.ranks.end(), 0);
  }
  std::set<std::int64_t> nodes;
  for (const std::int64_t rank : group.ranks) nodes.insert(rank / session().job().gpus_per_node);
  group.nodes = std::ssize(nodes);
  group.name = fmt::format("{} ({}-{})", process_group->getGroupName(), group.ranks.front(), group.ranks.back());
  const auto known =
      std::make_shared<KnownGroup>(KnownGroup{c10::weak_intrusive_ptr<c10d::ProcessGroup>(process_group), group});
  return (groups_[process_group.get()] = known)->group;
}

Turn Peers::next_turn(const Channel& channel) {
  std::vector<Channel>& channels = recorder().recording().channels;
  Turn& turn = last_turns_[channel.name];
  if (turn.channel == kNone) {
    turn.channel = static_cast<Index>(channels.size());
    channels.push_back(channel);
  }
  turn.key = fmt::format("{} #{}", channel.name, ++turn.number);
  return turn;
}

bool is_small_message(const at::Tensor& tensor) {
  constexpr std::size_t kLargestHostBytes = std::size_t{256} << 20;  // Pickled objects travel this way.
  if (tensor.layout() != at::kStrided) return false;
  if (tensor.is_cpu()) return tensor.nbytes() <= kLargestHostBytes;
  return tensor.numel() <=
         (c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true) ? kMostIntegers : kMostFloats);
}

Message message_of(const std::vector<at::Tensor>& tensors) {
  Message message{.contents = Contents::known};
  for (const at::Tensor& tensor : tensors) {
    message.bytes += tensor.numel() * tensor.element_size();
    const Contents contents = is_small_message(tensor) ? computed_contents_of(tensor) : Contents::unknown;
    message.contents = std::max(message.contents, std::min(contents, Contents::unknown));
  }
  if (message.contents == Contents::unknown) return message;
  const PlainDispatch plain;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    const at::Tensor values = values_of(tensor).contiguous();
    message.values.append(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
  }
  return message;
}

at::Tensor values_in(const Message& message, c10::ScalarType dtype) {
  if (message.contents == Contents::unknown) return {};
  const PlainDispatch plain;
  at::Tensor values = at::empty({static_cast<std::int64_t>(message.values.size() / c10::elementSize(dtype))}, dtype);
  message.values.copy(static_cast<char*>(values.mutable_data_ptr()), values.nbytes());
  return values;
}

void deliver(const at::Tensor& tensor, const at::Tensor& values, Contents contents) {
  if (tensor.numel() == 0) return;
  if (!values.defined()) {
    tensor.is_cpu() ? set_host_contents(tensor, Contents::unknown) : forget_values(tensor, std::nullopt);
  } else if (tensor.is_cpu()) {
    const PlainDispatch plain;
    tensor.copy_(values.reshape(tensor.sizes()));
    if (contents != Contents::known) set_host_contents(tensor, contents);
  } else {
    set_values(tensor, [&] { return values.reshape(tensor.sizes()); }, contents);
  }
}

}  // namespace device

void link_peers(PeerLink link) {
  const device::DeviceLock lock;
  device::session().peers().mailbox.emplace(std::move(link));
}

void become_rank(std::int64_t rank) {
  const device::DeviceLock lock;
  device::session().become_rank(rank);
}

void want_ranks(const std::vector<std::int64_t>& ranks) {
  const device::DeviceLock lock;
  std::optional<device::Mailbox>& mailbox = device::session().peers().mailbox;
  if (!mailbox)
    throw Error("This needs the job's other ranks, which only 'dryfit run' starts. Run the script with that.");
  if (mailbox->want(ranks)) return;
  throw Error(
      fmt::format("More than {} ranks exchange messages here, and dryfit would need a process for each. Predict a "
                  "job with fewer stages, or a smaller ring.",
                  kMostRunningRanks));
}

bool keeps_step_with_others() {
  const device::DeviceLock lock;
  return device::session().peers().keeps_step;
}

bool has_exchanged_messages() {
  const device::DeviceLock lock;
  return device::session().peers().exchanges_messages;
}

std::optional<std::string> broadcast_bytes(const std::string& group, std::int64_t source,
                                           const std::optional<std::string>& bytes) {
  using device::Contents;
  const device::DeviceLock lock;
  device::Peers& peers = device::session().peers();
  if (!peers.mailbox) return std::nullopt;
  const std::string key = peers.next_turn({.name = fmt::format("objects from {} in {}", source, group)}).key;
  if (source == device::session().job().rank) {
    peers.mailbox->post(key, {.contents = bytes ? Contents::known : Contents::unknown, .values = bytes.value_or("")});
    return std::nullopt;
  }
  if (!peers.mailbox->is_running(source)) return std::nullopt;
  const auto message = peers.mailbox->fetch(source, key, /*can_do_without=*/true);
  return message && message->contents == Contents::known ? std::optional(message->values) : std::nullopt;
}

}  // namespace dryfit
