#pragma once

#include <map>
#include <string>
#include <vector>

#include "dryfit/effects.h"
#include "sandbox/scratch.h"

namespace dryfit::sandbox {

using Variables = std::map<std::string, std::string>;

/// The supervisor's side of the program in sandbox/gate, through which a command's connections and signals go.
class Gate {
 public:
  Gate(const Scratch& scratch, Network network, bool is_real_run);

  /// What the gate's program must be started with, after the arguments that a ProcessTree gives it.
  [[nodiscard]] std::vector<std::string> arguments() const;
  [[nodiscard]] std::vector<int> inherited_descriptors() const { return {ends_.first.number(), listing_.number()}; }

  /// In the command's first process, last before it starts. Adds the variables that it needs.
  void enter(Variables& variables);

  [[nodiscard]] std::vector<KeptIn> kept_in() const;

 private:
  const Scratch& scratch_;
  Network network_;
  bool is_real_run_;
  std::pair<Descriptor, Descriptor> ends_;  // The gate's, and the command's.
  Descriptor listing_;
};

}  // namespace dryfit::sandbox
