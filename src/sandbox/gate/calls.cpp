// Learns of the calls that the command's processes make, from the kernel or from the preloaded library.

#include "sandbox/gate/calls.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <sys/xattr.h>

#include <fstream>
#include <optional>
#include <thread>

#include "sandbox/gate/judge.h"
#include "sandbox/gate/relay.h"

namespace dryfit::gate {
namespace {

/// A process that the kernel has stopped in a call.
class Caller {
 public:
  explicit Caller(pid_t thread) : folder_(fmt::format("/proc/{}", thread)) {}

  bool read(std::uint64_t address, void* into, std::size_t size) const {
    const Descriptor memory(::open((folder_ / "mem").c_str(), O_RDONLY | O_CLOEXEC));
    return ::pread(memory.number(), into, size, static_cast<off_t>(address)) == static_cast<ssize_t>(size);
  }

  /// A number from what the kernel says of one of its descriptors.
  [[nodiscard]] int about(int descriptor, std::string_view key, int base) const {
    std::ifstream lines(folder_ / "fdinfo" / std::to_string(descriptor));
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with(key)) return static_cast<int>(std::strtol(&line[key.size()], nullptr, base));
    }
    return 0;
  }

  [[nodiscard]] std::optional<Call> socket_call(Call::Kind kind, int socket, std::uint64_t address,
                                                std::uint64_t size) const {
    Call call{.kind = kind, .size = static_cast<socklen_t>(std::min<std::uint64_t>(size, sizeof call.address))};
    if (!read(address, &call.address, call.size)) return std::nullopt;
    std::array<char, 32> name{};
    ::getxattr((folder_ / "fd" / std::to_string(socket)).c_str(), "system.sockprotoname", name.data(), name.size() - 1);
    const std::string_view protocol = name.data();
    call.family = protocol.ends_with("v6") ? AF_INET6 : AF_INET;
    call.is_stream = protocol.find("TCP") != std::string_view::npos;
    return call;
  }

 private:
  fs::path folder_;
};

Decision judge_messages(pid_t thread, int socket, std::uint64_t first, std::uint64_t count) {
  const Caller caller(thread);
  for (std::uint64_t index = 0; index < std::min<std::uint64_t>(count, UIO_MAXIOV); ++index) {
    msghdr header{};
    if (!caller.read(first + (index * sizeof(mmsghdr)), &header, sizeof header)) return refused(EACCES);
    if (header.msg_name == nullptr || header.msg_namelen == 0) continue;
    const auto address = reinterpret_cast<std::uint64_t>(header.msg_name);
    const std::optional<Call> call = caller.socket_call(Call::Kind::send, socket, address, header.msg_namelen);
    if (Decision decision = call ? judge(thread, *call) : refused(EACCES); !decision.answer.passes) return decision;
  }
  return passed();
}

Decision judge_stopped_call(const seccomp_notif& stopped) {
  const auto thread = static_cast<pid_t>(stopped.pid);
  const Caller caller(thread);
  const auto& argument = stopped.data.args;
  const auto first = static_cast<int>(argument[0]);
  const auto signal = [&](pid_t target, std::uint64_t number) {
    return judge(thread, {.kind = Call::Kind::signal, .target = target, .signal = static_cast<int>(number)});
  };
  const auto to_address = [&](Call::Kind kind, std::uint64_t address, std::uint64_t size) {
    const std::optional<Call> call = caller.socket_call(kind, first, address, size);
    return call ? judge(thread, *call) : refused(EACCES);
  };
  switch (stopped.data.nr) {
    case SYS_connect:
      return to_address(Call::Kind::connect, argument[1], argument[2]);
    case SYS_sendto:
      return to_address(Call::Kind::send, argument[4], argument[5]);
    case SYS_sendmsg:
      return judge_messages(thread, first, argument[1], 1);
    case SYS_sendmmsg:
      return judge_messages(thread, first, argument[1], argument[2]);
    case SYS_tgkill:
    case SYS_rt_tgsigqueueinfo:
      return signal(first, argument[2]);
    case SYS_pidfd_send_signal: {
      const pid_t target = caller.about(first, "Pid:", 10);
      return target > 0 ? signal(target, argument[1]) : refused(ESRCH);
    }
    default:
      return signal(first, argument[1]);
  }
}

bool replace_socket(int filter, const seccomp_notif& stopped, const Descriptor& socket) {
  const auto number = static_cast<int>(stopped.data.args[0]);
  const int flags = Caller(static_cast<pid_t>(stopped.pid)).about(number, "flags:", 8);
  ::fcntl(socket.number(), F_SETFL, flags & O_NONBLOCK);
  seccomp_notif_addfd change{.id = stopped.id,
                             .flags = SECCOMP_ADDFD_FLAG_SETFD,
                             .srcfd = static_cast<std::uint32_t>(socket.number()),
                             .newfd = static_cast<std::uint32_t>(number),
                             .newfd_flags = static_cast<std::uint32_t>(flags & O_CLOEXEC)};
  return ::ioctl(filter, SECCOMP_IOCTL_NOTIF_ADDFD, &change) >= 0;
}

[[noreturn]] void answer_the_kernel(int filter) {
  for (;;) {
    seccomp_notif stopped{};
    if (::ioctl(filter, SECCOMP_IOCTL_NOTIF_RECV, &stopped) != 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));  // Its caller has gone, perhaps as the last one.
      continue;
    }
    Decision decision = judge_stopped_call(stopped);
    if (decision.socket.number() >= 0 && !replace_socket(filter, stopped, decision.socket)) decision = refused(EACCES);
    seccomp_notif_resp response{.id = stopped.id, .error = -decision.answer.error};
    if (decision.answer.passes) response.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    if (::ioctl(filter, SECCOMP_IOCTL_NOTIF_SEND, &response) == 0 && decision.afterwards) decision.afterwards();
  }
}

[[noreturn]] void answer_the_library(int listener) {
  for (;;) {
    const Descriptor asker(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    const pid_t process = sandbox::trusted_peer_of(asker);
    Packet<Call> call;
    if (process == 0 || !call.receive(asker.number())) continue;
    const Decision decision = judge(process, call.value);
    if (Packet<Answer>{decision.answer, decision.socket.number()}.send(asker.number()) && decision.afterwards)
      decision.afterwards();
  }
}

}  // namespace

void answer_calls() {
  const int listener = ::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  const AbstractAddress address(settings().own_sockets + "-gate");
  if (::bind(listener, address.get(), address.size) != 0 || ::listen(listener, SOMAXCONN) != 0) return;
  // The program names an address of its own, to learn whether this machine lets the gate read its calls.
  Packet<std::uint64_t> probe;
  char byte = 0;
  if (!probe.receive(settings().hand_over)) return;
  Packet<bool> can_read{Caller(settings().program).read(probe.value, &byte, 1)};
  Packet<bool> filter;
  if (!can_read.send(settings().hand_over) || !filter.receive(settings().hand_over)) return;
  if (filter.descriptor < 0) answer_the_library(listener);
  ::close(listener);
  answer_the_kernel(filter.descriptor);
}

void finish_listing() {
  for (int waited = 0; waited < 500 && has_unread_clients(); ++waited)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace dryfit::gate
