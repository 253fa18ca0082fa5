// The C library's calls that reach other processes. See gate/contract.h.

#include "sandbox/preload/gate.h"

#include <fcntl.h>

#include <cerrno>

#include "sandbox/preload/contract.h"
#include "sandbox/preload/interpose.h"
#include "sandbox/preload/place.h"

namespace dryfit::preload {
namespace {

using gate::Call;

constinit std::array<char, sizeof(sockaddr_un::sun_path)> gate_name{};

[[gnu::constructor]] void find_gate() { starting_variable(kGateVariable).copy(gate_name.data(), gate_name.size() - 1); }

std::optional<int> ask(const Call& call, int socket) {
  const gate::AbstractAddress address(gate_name.data());
  const int link = ::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  gate::Packet<gate::Answer> answer{{.error = EACCES}};
  if (TEMP_FAILURE_RETRY(::syscall(SYS_connect, link, address.get(), address.size)) == 0 &&
      gate::Packet<Call>{call}.send(link))
    answer.receive(link);
  ::close(link);
  if (answer.descriptor >= 0) {
    ::fcntl(answer.descriptor, F_SETFL, ::fcntl(socket, F_GETFL));
    ::dup3(answer.descriptor, socket, (::fcntl(socket, F_GETFD) & FD_CLOEXEC) != 0 ? O_CLOEXEC : 0);
    ::close(answer.descriptor);
  }
  if (answer.value.passes) return std::nullopt;
  errno = answer.value.error;
  return answer.value.error == 0 ? 0 : -1;
}

int option_of(int socket, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  ::getsockopt(socket, SOL_SOCKET, name, &value, &size);
  return value;
}

}  // namespace

std::optional<int> ask_gate(Call::Kind kind, int socket, const sockaddr* address, socklen_t size) {
  if (gate_name[0] == '\0' || address == nullptr || size == 0) return std::nullopt;
  Call call{kind, option_of(socket, SO_DOMAIN), option_of(socket, SO_TYPE) == SOCK_STREAM,
            std::min<socklen_t>(size, sizeof call.address)};
  std::memcpy(&call.address, address, call.size);
  return ask(call, socket);
}

// NOLINTBEGIN(bugprone-macro-parentheses, readability-identifier-naming)

DRYFIT_INTERPOSE(ssize_t, sendto,
                 (int socket, const void* bytes, size_t count, int flags, const sockaddr* address, socklen_t size)) {
  return ask_about_address(Call::Kind::send, socket, address, size,
                           [&] { return DRYFIT_NEXT(sendto)(socket, bytes, count, flags, address, size); });
}

DRYFIT_INTERPOSE(ssize_t, sendmsg, (int socket, const msghdr* message, int flags)) {
  return ask_about_address(Call::Kind::send, socket, static_cast<const sockaddr*>(message->msg_name),
                           message->msg_namelen, [&] { return DRYFIT_NEXT(sendmsg)(socket, message, flags); });
}

// A signal can interrupt the wait for the gate's answer, and no caller expects that of `kill`.
DRYFIT_INTERPOSE(int, kill, (pid_t target, int signal)) {
  const bool asks = gate_name[0] != '\0' && signal != 0;
  const auto result = asks ? ask({.kind = Call::Kind::signal, .target = target, .signal = signal}, -1) : std::nullopt;
  return result ? *result : static_cast<int>(TEMP_FAILURE_RETRY(::syscall(SYS_kill, target, signal)));
}

DRYFIT_INTERPOSE(int, killpg, (pid_t group, int signal)) { return interposed_kill(-group, signal); }

// NOLINTEND(bugprone-macro-parentheses, readability-identifier-naming)

}  // namespace dryfit::preload
