#pragma once

#include <memory>

#include "sandbox/gate.h"
#include "sandbox/processes.h"
#include "sandbox/reuse.h"

namespace dryfit::sandbox {

/// The folder of dryfit's shared libraries and programs.
fs::path library_folder();

/// This process's environment.
Variables current_variables();

/// A program that has been started where it can change no file, and reaches others only through the gate. None of its
/// processes outlives this.
class Sandbox {
 public:
  /// `startup` is the folder that stays first in every process's PYTHONPATH.
  Sandbox(const Scratch& scratch, const std::vector<std::string>& program, Variables variables, const fs::path& startup,
          Network network, const Reuse::Identity& identity, Offered made_up = {});

  ProcessTree& processes() { return *processes_; }
  [[nodiscard]] Changes changes() const { return find_changes(scratch_, form_); }
  [[nodiscard]] std::vector<KeptIn> kept_in() const { return gate_->kept_in(); }
  void begin(Doubt doubt);
  void note_error() { reuse_.note_error(); }

  struct Files {
    FileOutcome outcome;
    bool was_misled = false;  ///< By cached files. Another run will not get them.
  };
  /// Once no process is left: fills the cache, and moves the command's files to `scratch.kept()`.
  Files finish(RunEnd ending);

 private:
  void start(std::vector<std::string> program, Variables variables, Network network, bool is_real_run);

  const Scratch& scratch_;
  Reuse reuse_;
  Form form_ = Form::overlay;
  std::unique_ptr<Gate> gate_;
  std::unique_ptr<ProcessTree> processes_;
};

}  // namespace dryfit::sandbox
