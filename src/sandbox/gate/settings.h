#pragma once

#include <string>
#include <string_view>

#include "sandbox/system.h"

namespace dryfit::gate {

using sandbox::Descriptor;
namespace fs = std::filesystem;

/// The gate's arguments. sandbox/gate.cpp writes them.
struct Settings {
  pid_t program = 0;
  int statuses = -1;   ///< Gets the program's status from waitpid.
  int hand_over = -1;  ///< The program gives its filter through this socket before it starts.
  int kept_in = -1;    ///< Gets a line for each thing that was kept in.
  std::string network;
  bool is_real_run = false;
  fs::path scratch;
  fs::path folder;          ///< For the certificates.
  std::string own_sockets;  ///< The start of the names of dryfit's own sockets.
};

const Settings& settings();

/// `kind` is "request", "connection" or "signal".
void keep_in(std::string_view kind, std::string_view target);

}  // namespace dryfit::gate
