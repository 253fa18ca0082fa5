#pragma once

#include "sandbox/system.h"

namespace dryfit::sandbox {

/// Tells a command's processes of `Scratch::exchange`.
inline constexpr const char* kExchangeVariable = "DRYFIT_RUN_FOLDER";

/// dryfit's own folder, which is made if need be. A command may write there.
fs::path own_folder();

/// The folder of one run, in dryfit's own folder. Making one deletes those of all but the last few runs.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  /// Deletes all but `kept()`.
  ~Scratch();

  [[nodiscard]] const fs::path& root() const { return root_; }
  /// No other run's sockets have names that start with this.
  [[nodiscard]] std::string socket_name() const { return "dryfit-" + root_.filename().string(); }
  /// dryfit's own folder, which a command writes in place.
  [[nodiscard]] fs::path own_folder() const { return root_.parent_path().parent_path(); }
  /// Where the command's processes and this one leave files for each other.
  [[nodiscard]] fs::path exchange() const { return root_ / "exchange"; }
  /// What the sandbox is made of.
  [[nodiscard]] fs::path sandbox() const { return root_ / "sandbox"; }
  /// The command's own versions of files, under their own absolute paths.
  [[nodiscard]] fs::path kept() const { return root_ / "files"; }

 private:
  fs::path root_;
  Descriptor lock_;  // Tells later runs that this one is not over.
};

/// Deletes the folders of the runs that are over, but for the last few.
void remove_old_runs(std::size_t runs_kept);

/// Deletes a tree of ours, read-only folders too. It follows no link.
void remove_tree(const fs::path& path);

}  // namespace dryfit::sandbox
