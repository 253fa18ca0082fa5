#pragma once

#include <functional>
#include <string>

#include "sandbox/gate/stream.h"

// The gate ends each client's TLS with a certificate of the run's own, and opens TLS of its own to the server.
namespace dryfit::gate {

/// Makes the run's certificate, whose key never leaves this process, and the files that make clients trust it.
bool make_authority();

/// `host` stands in where the client names none. `connect` gives the server's stream, for the name that was asked for.
/// If nothing that the user trusts vouches for the server, neither does the run's certificate, so the client decides
/// as it would have.
void shake_hands(Stream& client, const std::string& host, const std::function<Stream&(const std::string&)>& connect);

}  // namespace dryfit::gate
