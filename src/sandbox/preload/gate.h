#pragma once

#include <optional>

#include "sandbox/gate/contract.h"

namespace dryfit::preload {

/// Asks the gate, on a machine whose kernel cannot. Gives the call's result, or no value if it is to be made.
std::optional<int> ask_gate(gate::Call::Kind kind, int socket, const sockaddr* address, socklen_t size);

template <typename Make>
auto ask_about_address(gate::Call::Kind kind, int socket, const sockaddr* address, socklen_t size, const Make& make) {
  const std::optional<int> result = ask_gate(kind, socket, address, size);
  return result ? *result : make();
}

}  // namespace dryfit::preload
