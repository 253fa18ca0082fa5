#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "sandbox/scratch.h"

// The ways to keep a command from changing the user's files, best first.
namespace dryfit::sandbox {

enum class Form : std::uint8_t {
  overlay,   ///< The kernel gives the command its own view of every file system.
  redirect,  ///< sandbox/preload redirects the C library's calls, and Landlock refuses the writes that slip past.
  unguarded  ///< The same without Landlock.
};

/// The command's changes to the tree at `real` are in `changes`.
struct ChangedTree {
  fs::path real;
  fs::path changes;
  /// It stands in for folders that could not be overlaid, so it also lists the unchanged entries of those.
  bool is_skeleton = false;
};

/// What the command finds besides the user's own files. By its path, each file has where it is now; a folder has none.
using Offered = std::map<fs::path, fs::path>;

/// These change the calling process for good, and throw where the machine refuses.
/// `texts` are the command's words and variables, which may name folders that it will write to.
void enter_overlay(const Scratch& scratch, const Offered& offered, const std::vector<std::string>& texts);
void refuse_other_writes(const Scratch& scratch);

std::vector<ChangedTree> overlay_changes(const Scratch& scratch);

/// Makes the tree that the preloaded library writes to.
void make_shadow_tree(const Scratch& scratch, const Offered& offered);

inline fs::path shadow_tree(const Scratch& scratch) { return scratch.sandbox() / "shadow"; }

}  // namespace dryfit::sandbox
