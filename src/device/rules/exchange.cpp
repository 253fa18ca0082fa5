// The values of a collective whose ranks are all running, such as the stages of a pipeline.

#include "device/rules/exchange.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <numeric>

#include "device/dispatch/shapes.h"
#include "device/session.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

/// Posted by a rank that goes on as if all were alike. The others must then do the same, or they would disagree.
constexpr Contents kGoesAlone = Contents::blank;

std::int64_t total_elements(const std::vector<at::Tensor>& tensors) {
  std::int64_t elements = 0;
  for (const at::Tensor& tensor : tensors) elements += tensor.numel();
  return elements;
}

/// Cuts `flat` up among the outputs. False if it is of another size.
bool deliver_all(const std::vector<at::Tensor>& outputs, const at::Tensor& flat, Contents contents) {
  if (flat.defined() && flat.numel() != total_elements(outputs)) return false;
  const PlainDispatch plain;
  std::int64_t start = 0;
  for (const at::Tensor& output : outputs) {
    deliver(output, flat.defined() ? flat.narrow(0, start, output.numel()) : flat, contents);
    start += output.numel();
  }
  return true;
}

std::optional<Message> hear(const Exchange& exchange, Mailbox& mailbox, std::int64_t rank) {
  std::optional<Message> message = mailbox.fetch(rank, exchange.turn.key, /*can_do_without=*/true);
  exchange.group.is_out_of_step = !message;
  if (!message && session().peers().keeps_step && mailbox.has_ended(rank)) mailbox.link().leave_with(rank);
  return message;
}

/// For a broadcast or a scatter.
bool hear_from_root(const Exchange& exchange, Mailbox& mailbox) {
  const Group& group = exchange.group;
  const std::int64_t root = exchange.call.integer("root_rank");
  const bool scatters = exchange.pattern == Pattern::scatter;
  if (exchange.outputs.empty() || !std::ranges::all_of(exchange.outputs, is_small_message)) return false;
  if (scatters && group.ranks.size() > kMostRunningRanks) return false;
  if (root == group.own_place) {
    mailbox.post(exchange.turn.key, message_of(exchange.inputs));
    return false;
  }
  // A few whole numbers may be flags or sizes, without which this rank would go another way.
  constexpr std::int64_t kFewNumbers = 64;
  const at::Tensor& first = exchange.outputs[0];
  if (mailbox.link().runs_roots && c10::isIntegralType(first.scalar_type(), true) && first.numel() <= kFewNumbers)
    mailbox.want({group.ranks.at(root)});
  if (group.is_out_of_step || !mailbox.is_running(group.ranks.at(root))) return false;
  const std::optional<Message> message = hear(exchange, mailbox, group.ranks[root]);
  if (!message) return false;
  const PlainDispatch plain;
  at::Tensor values = values_in(*message, exchange.outputs[0].scalar_type());
  if (scatters && values.defined()) values = values.tensor_split(std::ssize(group.ranks))[group.own_place];
  return deliver_all(exchange.outputs, values, message->contents);
}

/// How many elements of an all-to-all's input go to each rank.
std::vector<std::int64_t> parts_of(const Exchange& exchange) {
  const std::size_t ranks = exchange.group.ranks.size();
  const at::Tensor& input = exchange.inputs[0];
  std::vector<std::int64_t> parts;
  if (exchange.call.name() == "alltoall_") {
    for (const at::Tensor& each : exchange.inputs) parts.push_back(each.numel());
    return parts;
  }
  parts = exchange.call.integers("input_split_sizes");
  for (std::int64_t& rows : parts) rows *= input.numel() / std::max<std::int64_t>(input.size(0), 1);
  return parts.empty() ? std::vector(ranks, input.numel() / static_cast<std::int64_t>(ranks)) : parts;
}

// Before their tokens, experts exchange how many there will be. Real counts that are uneven make the ranks differ.
void start_experts(const Exchange& exchange, Mailbox& mailbox) {
  constexpr std::size_t kLargestGroup = 8;
  const at::Tensor& counts = exchange.inputs[0];
  if (exchange.group.ranks.size() > kLargestGroup || counts.numel() == 0 || !is_small_message(counts)) return;
  if (computed_contents_of(counts) > Contents::drawn) return;
  const PlainDispatch plain;
  const bool are_even = at::equal(values_of(counts).min(), values_of(counts).max());
  if (!are_even && mailbox.want(exchange.group.ranks)) session().peers().keeps_step = true;
}

/// Undefined for a reduction that is not followed.
at::Tensor reduced_over_ranks(const std::vector<at::Tensor>& each, const Call& call) {
  using Op = c10d::ReduceOp;
  const at::Tensor all = at::stack(each);
  switch (call.named("reduce_op").toCustomClass<Op>()->op_) {
    case Op::SUM:
      return all.sum(0).to(all.scalar_type());
    case Op::AVG:
      return all.sum(0).div(all.size(0)).to(all.scalar_type());
    case Op::PRODUCT:
      return all.prod(0).to(all.scalar_type());
    case Op::MIN:
      return all.amin(0);
    case Op::MAX:
      return all.amax(0);
    default:
      return {};
  }
}

/// What this rank receives, as one flat tensor. Undefined if the messages do not fit together.
at::Tensor combined(const Exchange& exchange, const std::vector<Message>& messages) {
  const PlainDispatch plain;
  const std::int64_t own = exchange.group.own_place;
  std::vector<at::Tensor> each;
  for (const Message& message : messages) {
    at::Tensor values = values_in(message, exchange.inputs[0].scalar_type());
    if (exchange.pattern == Pattern::all_to_all) {
      const bool adds_up = std::reduce(message.parts.begin(), message.parts.end()) == values.numel();
      if (message.parts.size() != messages.size() || !adds_up) return {};
      values = values.split_with_sizes(message.parts)[own];
    } else if (exchange.pattern != Pattern::gather && message.bytes != messages[own].bytes) {
      return {};
    }
    each.push_back(values);
  }
  if (exchange.pattern == Pattern::gather || exchange.pattern == Pattern::all_to_all) return at::cat(each);
  const at::Tensor all = reduced_over_ranks(each, exchange.call);
  return all.defined() && exchange.pattern == Pattern::reduce_scatter ? all.tensor_split(std::ssize(each))[own] : all;
}

bool can_be_exchanged(const Exchange& exchange) {
  const std::vector<at::Tensor>& inputs = exchange.inputs;
  if (inputs.empty() || exchange.group.ranks.size() > kMostRunningRanks) return false;
  if (inputs.size() > 1 && exchange.call.name().find("coalesced") != std::string::npos) return false;
  // All ranks must answer alike, and the sizes of an all-to-all differ between them.
  if (exchange.pattern == Pattern::all_to_all)
    return c10::isIntegralType(inputs[0].scalar_type(), /*includeBool=*/true);
  return std::ranges::all_of(inputs, is_small_message);
}

}  // namespace

bool exchange_values(const Exchange& exchange) {
  Mailbox& mailbox = *session().peers().mailbox;
  if (exchange.pattern == Pattern::broadcast || exchange.pattern == Pattern::scatter)
    return hear_from_root(exchange, mailbox);
  if (!can_be_exchanged(exchange)) return false;
  if (exchange.pattern == Pattern::all_to_all) start_experts(exchange, mailbox);
  Group& group = exchange.group;
  const auto is_running = [&](std::int64_t rank) { return mailbox.is_running(rank); };
  const bool goes_alone = group.is_out_of_step || !std::ranges::all_of(group.ranks, is_running);
  Message own = goes_alone ? Message{.contents = kGoesAlone} : message_of(exchange.inputs);
  if (exchange.pattern == Pattern::all_to_all) own.parts = parts_of(exchange);
  mailbox.post(exchange.turn.key, own);
  if (goes_alone || exchange.outputs.empty() || own.contents == Contents::unknown) return false;
  std::vector<Message> messages;
  Contents contents = Contents::known;
  for (const std::int64_t rank : group.ranks) {
    std::optional<Message> message = hear(exchange, mailbox, rank);
    if (!message || message->contents == kGoesAlone) return false;
    contents = std::max(contents, message->contents);
    messages.push_back(std::move(*message));
  }
  if (contents == Contents::unknown) return deliver_all(exchange.outputs, {}, contents);
  const at::Tensor values = combined(exchange, messages);
  return values.defined() && deliver_all(exchange.outputs, values, contents);
}

}  // namespace dryfit::device
