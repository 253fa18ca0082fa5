// The sizes follow NCCL's source: init.cc, transport/p2p.cc, transport/nvls.cc and graph/paths.cc.

#include "core/gpu/communicators.h"

#include <algorithm>
#include <bit>

#include "dryfit/units.h"

namespace dryfit {
namespace {

// To receive takes the buffers of three protocols, 9.2 MiB, and to send a few bytes. Both come in pages of 2 MiB.
constexpr std::int64_t kConnectionBytes = 12 * kMiB;

std::int64_t channels_of(const Gpu& gpu) {
  if (nvlink_count(gpu) == 0) return 4;
  return gpu.architecture() >= 100 ? 32 : std::min(2 * nvlink_count(gpu), 24);
}

// The stack of NCCL's kernels is set aside for every thread that the card can hold. The figure is what remains of
// 1.06 GB after a communicator's start on an H100 (NVIDIA/nccl issue 1685), less a bare context.
std::int64_t stack_bytes(const Gpu& gpu) { return 2 * kKiB * gpu.multiprocessors * gpu.threads_per_multiprocessor; }

// Between nodes the channels are shared out, and all remote peers use one pair of buffers.
std::int64_t peer_bytes(const Gpu& gpu, const Communicators::Group& group, std::int64_t peers) {
  constexpr std::int64_t kPeersInARound = 8;
  constexpr std::int64_t kNetworkBytesPerChannel = 4 * kMiB;
  const auto all = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(channels_of(gpu)));
  std::int64_t each = nvlink_count(gpu) > 0 && group.nodes == 1 ? all : 2;
  while (group.nodes > 1 && each > 1 && each * ceil_div(group.ranks, kPeersInARound) > all) each /= 2;
  const std::int64_t near = std::min(peers, ceil_div(group.ranks, group.nodes) - 1);
  return (near * each * kConnectionBytes) + (group.nodes > 1 ? all * kNetworkBytesPerChannel : 0);
}

}  // namespace

int nvlink_count(const Gpu& gpu) {
  constexpr double kLeastOfASwitch = 150e9;
  const double each = gpu.architecture() >= 100 ? 50e9 : 25e9;
  return gpu.link_bytes_per_second < kLeastOfASwitch ? 0 : static_cast<int>(gpu.link_bytes_per_second / each);
}

std::int64_t Communicators::connect(const Gpu& gpu, const Group& group, Use use) {
  std::int64_t bytes = connected_.empty() ? stack_bytes(gpu) : 0;
  std::set<std::string>& ways = connected_[group.name];
  const auto add = [&](const char* way, std::int64_t size) { bytes += ways.insert(way).second ? size : 0; };
  if (group.ranks == 1) return bytes;
  if (use >= Use::every_peer) {
    add("peers", peer_bytes(gpu, group, use == Use::one_peer ? 1 : group.ranks - 1));
    return bytes;
  }
  add("ring", channels_of(gpu) * kConnectionBytes);
  // From Hopper on the switch can add and copy for three cards or more, with two buffers of 1 MiB a channel and card.
  const std::int64_t near = ceil_div(group.ranks, group.nodes);
  const bool uses_the_switch = gpu.architecture() >= 90 && nvlink_count(gpu) > 0 && near > 2;
  if (uses_the_switch) add("switch", (gpu.architecture() >= 100 ? 24 : 16) * near * 2 * kMiB);
  if (use == Use::all_reduce && (!uses_the_switch || group.nodes > 1)) add("tree", channels_of(gpu) * kConnectionBytes);
  return bytes;
}

}  // namespace dryfit
