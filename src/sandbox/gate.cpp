#include "sandbox/gate.h"

#include <fmt/format.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <fstream>
#include <span>

#include "base/text.h"
#include "dryfit/error.h"
#include "sandbox/gate/contract.h"
#include "sandbox/preload/contract.h"

namespace dryfit {

constexpr std::array<std::string_view, 3> kNetworkNames{"reads", "open", "none"};

Network parse_network(std::string_view name) {
  const auto* const found = std::ranges::find(kNetworkNames, lower_case(name));
  if (found == kNetworkNames.end())
    throw UsageError(fmt::format("--network must be reads, open or none, but is '{}'.", printable(name)));
  return static_cast<Network>(found - kNetworkNames.begin());
}

std::string_view name_of(Network network) { return kNetworkNames.at(static_cast<std::size_t>(network)); }

}  // namespace dryfit

namespace dryfit::sandbox {
namespace {

#ifdef __aarch64__
constexpr std::uint32_t kArchitecture = AUDIT_ARCH_AARCH64;
#else
constexpr std::uint32_t kArchitecture = AUDIT_ARCH_X86_64;
#endif
constexpr unsigned kWaitsThroughSignals = 1U << 5U;  // From Linux 5.19; older headers lack it.

/// The kernel's program that chooses which calls the gate is asked about.
std::vector<sock_filter> filter_for(Network network) {
  const auto load = [](std::size_t offset) -> sock_filter {
    return BPF_STMT(BPF_LD | BPF_W | BPF_ABS, static_cast<std::uint32_t>(offset));
  };
  const auto unless_equal = [](std::uint32_t value, std::uint8_t skipped) -> sock_filter {
    return BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skipped);
  };
  const auto give = [](std::uint32_t action) -> sock_filter { return BPF_STMT(BPF_RET | BPF_K, action); };
  const sock_filter allow = give(SECCOMP_RET_ALLOW);
  const sock_filter ask = give(SECCOMP_RET_USER_NOTIF);
  const sock_filter refuse = give(SECCOMP_RET_ERRNO | ENOSYS);
  std::vector<sock_filter> filter{load(offsetof(seccomp_data, arch)),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kArchitecture, 1, 0), refuse,
                                  load(offsetof(seccomp_data, nr))};
  const auto always = [&](int call, sock_filter action) {
    filter.insert(filter.end(), {unless_equal(call, 1), action});
  };
  const auto ask_unless = [&](int call, std::size_t argument, std::uint32_t value) {
    const sock_filter read = load(offsetof(seccomp_data, args) + (argument * sizeof(std::uint64_t)));
    filter.insert(filter.end(), {unless_equal(call, 4), read, unless_equal(value, 1), allow, ask});
  };
  // Signal 0 only asks whether a process is there.
  for (const int call : {SYS_kill, SYS_tkill, SYS_rt_sigqueueinfo, SYS_pidfd_send_signal}) ask_unless(call, 1, 0);
  for (const int call : {SYS_tgkill, SYS_rt_tgsigqueueinfo}) ask_unless(call, 2, 0);
  always(SYS_connect, ask);
  if (network != Network::open) {
    ask_unless(SYS_sendto, 5, 0);  // The size of the address.
    ask_unless(SYS_sendmsg, 3, gate::kHandOver);
    always(SYS_sendmmsg, ask);
    always(SYS_io_uring_setup, refuse);  // What goes through a ring passes no filter.
  }
  filter.push_back(allow);
  return filter;
}

/// Not open if this machine cannot do it.
Descriptor install_filter(Network network) {
  std::vector<sock_filter> filter = filter_for(network);
  const auto install = [](std::span<sock_filter> program, unsigned flags) {
    const sock_fprog whole{static_cast<unsigned short>(program.size()), program.data()};
    return Descriptor(static_cast<int>(
        ::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER | flags, &whole)));
  };
  ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  Descriptor listener = install(filter, kWaitsThroughSignals);
  // Before Linux 5.9 the gate could not give a process a socket. `close_range` is as old.
  const bool is_new_enough = ::syscall(SYS_close_range, ~0U, ~0U, 0) == 0;
  return listener.number() < 0 && is_new_enough ? install(filter, 0) : std::move(listener);
}

}  // namespace

Gate::Gate(const Scratch& scratch, Network network, bool is_real_run)
    : scratch_(scratch),
      network_(network),
      is_real_run_(is_real_run),
      listing_(checked(::memfd_create("kept-in", MFD_CLOEXEC), "making a list")) {
  std::array<int, 2> ends{};
  checked(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "making a socket");
  ends_ = {Descriptor(ends[0]), Descriptor(ends[1])};
  fs::create_directories(scratch.exchange() / gate::kTrustedFolder);
}

std::vector<std::string> Gate::arguments() const {
  return {std::to_string(ends_.first.number()),
          std::to_string(listing_.number()),
          std::string(name_of(network_)),
          is_real_run_ ? "real" : "dry",
          scratch_.root(),
          scratch_.exchange(),
          scratch_.socket_name()};
}

void Gate::enter(Variables& variables) {
  ends_.first = Descriptor();
  const int socket = ends_.second.number();
  gate::Packet<bool> can_read;
  // The supervisor holds the gate's end too, so a gate that has crashed only falls silent.
  const timeval patience{.tv_sec = 20};
  ::setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  if (!gate::Packet<std::uint64_t>{reinterpret_cast<std::uint64_t>(&can_read)}.send(socket) ||
      !can_read.receive(socket)) {
    throw Error(fmt::format("Cannot start the network gate. See that {} has room, or install dryfit again.",
                            scratch_.own_folder().string()));
  }
  const Descriptor filter = can_read.value ? install_filter(network_) : Descriptor();
  gate::Packet<bool>{.descriptor = filter.number()}.send(socket);
  if (filter.number() < 0) {
    variables[std::string(preload::kGateVariable)] = scratch_.socket_name() + "-gate";
    fmt::print(stderr,
               "dryfit: this machine cannot enforce the network gate (it needs Linux 5.9, and seccomp's listeners). "
               "Connections and signals through the C library, as from Python and the shell, are still kept in, but "
               "those of a statically linked program are not.\n");
  }
  if (network_ != Network::reads) return;
  for (const char* name : gate::kTrustVariables) variables[name] = scratch_.exchange() / name;
  variables["SYSTEM_WGETRC"] = scratch_.exchange() / "SYSTEM_WGETRC";
}

std::vector<KeptIn> Gate::kept_in() const {
  std::vector<KeptIn> all;
  std::ifstream lines(fmt::format("/proc/self/fd/{}", listing_.number()));
  for (KeptIn each; std::getline(lines >> each.kind >> std::ws, each.target);) all.push_back(each);
  return all;
}

}  // namespace dryfit::sandbox
