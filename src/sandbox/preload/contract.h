#pragma once

#include <string_view>

// What the sandbox and the library that it preloads into a command's processes agree on.
namespace dryfit::preload {

/// Variables that start with this are handed to every child process, even if its parent drops them.
inline constexpr std::string_view kVariablePrefix = "DRYFIT_RUN_";
inline constexpr std::string_view kLibraryVariable = "DRYFIT_RUN_LIBRARY";  ///< Kept first in LD_PRELOAD.
inline constexpr std::string_view kStartupVariable = "DRYFIT_RUN_STARTUP";  ///< Kept first in PYTHONPATH.
/// The shadow tree, into which file calls are redirected. Without it they are left alone.
inline constexpr std::string_view kShadowVariable = "DRYFIT_RUN_SHADOW";
/// dryfit's own folder, which is written in place.
inline constexpr std::string_view kOwnFolderVariable = "DRYFIT_RUN_OWN_FOLDER";

/// The gate's socket, where the kernel cannot ask the gate itself.
inline constexpr std::string_view kGateVariable = "DRYFIT_RUN_GATE";
/// A file that gets a record for each use of a file: a Touch, the absolute path, and a zero byte. Without the file,
/// nothing is recorded.
inline constexpr std::string_view kJournalVariable = "DRYFIT_RUN_JOURNAL";

enum class Touch : char {
  asked = '?',     ///< A script asked whether it exists, and it did not.
  read = 'r',      ///< Or listed, or found missing.
  written = 'w',   ///< Made, replaced, moved or deleted.
  extended = 'a',  ///< Opened to write, keeping what it held.
  searched = 's',  ///< Python looks for modules in this folder, so its next listing is not the script's.
  too_many = '!'   ///< A process records no more reads from here on.
};

// The shadow tree mirrors the real one, as far as anything has been changed. It has two kinds of folder.
// - A passage has the sticky bit. It only leads to changes further down, and whatever it lacks is the real folder's.
// - A full folder lists all that the command sees there, so a name that it lacks has been deleted. Each unchanged
//   entry is a pointer: a symbolic link to the real path, with this prefix. Renaming an old file thus copies nothing.
inline constexpr std::string_view kPointerPrefix = "/././.";

}  // namespace dryfit::preload
