#pragma once

#include "sandbox/gate/address.h"

namespace dryfit::gate {

/// Serves a client that believes itself connected to `server`, on a thread of its own. Only reads reach the server.
void start_relay(Descriptor client, const Address& server);

/// Whether some client may have sent what has not been judged yet.
bool has_unread_clients();

}  // namespace dryfit::gate
