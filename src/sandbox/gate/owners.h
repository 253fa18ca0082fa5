#pragma once

#include <cstdint>
#include <string_view>

#include "sandbox/gate/address.h"

// Tells the command's own processes and servers from those that were there before.
namespace dryfit::gate {

enum class Owner : std::uint8_t { nobody, command, another };

bool is_member(pid_t process);

/// Whose socket would get what is sent to this address of this machine.
Owner owner_of_port(const Address& address, bool is_stream);
/// `name` starts with a zero byte.
Owner owner_of_abstract(std::string_view name);

}  // namespace dryfit::gate
