#pragma once

#include <netinet/in.h>

#include <optional>
#include <string>
#include <utility>

#include "sandbox/gate/settings.h"

namespace dryfit::gate {

/// An internet address and a port. One that IPv6 only wraps counts as IPv4.
class Address {
 public:
  explicit Address(const sockaddr_storage& address);
  /// The socket's own end.
  static Address of(const Descriptor& socket);

  [[nodiscard]] int family() const { return storage_.ss_family; }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  [[nodiscard]] socklen_t size() const { return family() == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6); }
  [[nodiscard]] int port() const { return ntohs(v4().sin_port); }
  [[nodiscard]] std::string host() const;
  [[nodiscard]] std::string text() const;

  [[nodiscard]] Address with_port(int port) const;
  /// Wrapped again, if a socket of this family needs that.
  [[nodiscard]] Address for_family(int socket_family) const;
  [[nodiscard]] bool is_this_machine() const;
  /// The address from which this machine would reach it. Asking sends nothing.
  [[nodiscard]] std::optional<Address> route() const;

 private:
  [[nodiscard]] const sockaddr_in& v4() const { return reinterpret_cast<const sockaddr_in&>(storage_); }
  [[nodiscard]] const sockaddr_in6& v6() const { return reinterpret_cast<const sockaddr_in6&>(storage_); }

  sockaddr_storage storage_;
};

/// Two ends of a TCP connection on loopback, the first of this family. Neither is open if that failed.
std::pair<Descriptor, Descriptor> connected_pair(int family);

}  // namespace dryfit::gate
