#pragma once

#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

// What the gate's program, those who start it and the preloaded library agree on. Nothing here allocates.
//
// The gate is the parent of a command's processes, and adopts their orphans. The kernel stops each of their
// connections and signals, and asks it what to do. Where the kernel cannot, the preloaded library asks instead.
namespace dryfit::gate {

/// The supervisor sends this to have every process of the command killed.
inline constexpr int kEndSignal = SIGUSR1;

/// The kernel's filter lets a `sendmsg` with this spare argument pass, so that the filter itself can be handed over.
inline constexpr std::uint32_t kHandOver = 0x64727966;

/// Each of these makes some client trust the certificates in the file that it names.
inline constexpr std::array kTrustVariables{
    "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE",  "CURL_CA_BUNDLE",    "GIT_SSL_CAINFO",    "AWS_CA_BUNDLE",
    "PIP_CERT",      "NODE_EXTRA_CA_CERTS", "HTTPLIB2_CA_CERTS", "CARGO_HTTP_CAINFO", "CONDA_SSL_VERIFY"};

/// In the gate's folder: the run's own certificate, and the folder of those that the command's clients trust.
inline constexpr const char* kAuthorityFile = "authority.pem";
inline constexpr const char* kTrustedFolder = "trusted";

/// A call that a process of the command is about to make.
struct Call {
  enum class Kind : std::uint8_t { connect, send, signal };

  Kind kind = Kind::connect;
  int family = AF_UNSPEC;  ///< Of the socket.
  bool is_stream = false;
  socklen_t size = 0;
  sockaddr_storage address{};
  pid_t target = 0;  ///< As for kill.
  int signal = 0;
};

/// What becomes of a call. A socket that comes with it is connected already, and takes the place of the caller's.
struct Answer {
  bool passes = false;
  int error = 0;  ///< If it does not pass, it fails with this, or seems to succeed.
};

/// A socket's address that is no file, and so needs no room on a disk and no short path.
struct AbstractAddress {
  explicit AbstractAddress(std::string_view name)
      : size(static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 +
                                    name.copy(&address.sun_path[1], sizeof address.sun_path - 1))) {}
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX};
  socklen_t size;
};

/// One packet, and a descriptor with it unless that is -1.
template <typename Value>
struct Packet {
  Value value{};
  int descriptor = -1;

  /// `transfer` is `sendmsg` or `recvmsg`, given the header.
  template <typename Transfer>
  bool move(bool sends, const Transfer& transfer) {
    iovec part{&value, sizeof value};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
    msghdr header{.msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
    cmsghdr* const rights = CMSG_FIRSTHDR(&header);
    *rights = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
    if (sends && descriptor < 0) header.msg_controllen = 0;
    if (TEMP_FAILURE_RETRY(transfer(&header)) != static_cast<ssize_t>(sizeof value)) return false;
    if (header.msg_controllen > 0) std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    return true;
  }
  bool send(int socket) {
    return move(true, [&](msghdr* header) { return ::syscall(SYS_sendmsg, socket, header, MSG_NOSIGNAL, kHandOver); });
  }
  bool receive(int socket) {
    return move(false, [&](msghdr* header) { return ::recvmsg(socket, header, MSG_CMSG_CLOEXEC); });
  }
};

}  // namespace dryfit::gate
