#include "sandbox/gate/address.h"

#include <arpa/inet.h>
#include <fmt/format.h>

#include <array>
#include <cstring>

namespace dryfit::gate {
namespace {

constexpr std::size_t kWrappedAt = 12;

template <typename Specific>
sockaddr_storage stored(const Specific& address) {
  sockaddr_storage storage{};
  std::memcpy(&storage, &address, sizeof address);
  return storage;
}

}  // namespace

Address::Address(const sockaddr_storage& address) : storage_(address) {
  if (family() != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&v6().sin6_addr)) return;
  sockaddr_in plain{.sin_family = AF_INET, .sin_port = v6().sin6_port};
  std::memcpy(&plain.sin_addr, &v6().sin6_addr.s6_addr[kWrappedAt], sizeof plain.sin_addr);
  storage_ = stored(plain);
}

Address Address::of(const Descriptor& socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  ::getsockname(socket.number(), reinterpret_cast<sockaddr*>(&address), &size);
  return Address(address);
}

std::string Address::host() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  const void* const bytes = family() == AF_INET ? static_cast<const void*>(&v4().sin_addr) : &v6().sin6_addr;
  ::inet_ntop(family(), bytes, text.data(), text.size());
  return text.data();
}

std::string Address::text() const {
  return family() == AF_INET ? fmt::format("{}:{}", host(), port()) : fmt::format("[{}]:{}", host(), port());
}

Address Address::with_port(int port) const {
  Address changed = *this;
  reinterpret_cast<sockaddr_in&>(changed.storage_).sin_port = htons(port);  // Both families have it there.
  return changed;
}

Address Address::for_family(int socket_family) const {
  if (socket_family != AF_INET6 || family() != AF_INET) return *this;
  sockaddr_in6 wrapped{.sin6_family = AF_INET6, .sin6_port = v4().sin_port};
  ::inet_pton(AF_INET6, ("::ffff:" + host()).c_str(), &wrapped.sin6_addr);
  Address changed = *this;
  changed.storage_ = stored(wrapped);
  return changed;
}

bool Address::is_this_machine() const {
  const std::string name = host();
  if (name.starts_with("127.") || name == "0.0.0.0" || name == "::") return true;
  const std::optional<Address> source = route();
  return source && source->host() == name;
}

std::optional<Address> Address::route() const {
  const Descriptor probe(::socket(family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (::connect(probe.number(), get(), size()) != 0) return std::nullopt;
  return of(probe).with_port(0);
}

std::pair<Descriptor, Descriptor> connected_pair(int family) {
  const Address loopback(stored(sockaddr_in{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}));
  const Descriptor listener(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (::bind(listener.number(), loopback.get(), loopback.size()) != 0 || ::listen(listener.number(), 1) != 0)
    return {Descriptor(), Descriptor()};
  Descriptor first(::socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const Address address = Address::of(listener).for_family(family);
  if (::connect(first.number(), address.get(), address.size()) != 0) return {Descriptor(), Descriptor()};
  sockaddr_storage peer{};
  socklen_t size = sizeof peer;
  Descriptor second(::accept4(listener.number(), reinterpret_cast<sockaddr*>(&peer), &size, SOCK_CLOEXEC));
  if (Address(peer).text() != Address::of(first).text())
    return {Descriptor(), Descriptor()};  // Someone else was quicker.
  return {std::move(first), std::move(second)};
}

}  // namespace dryfit::gate
