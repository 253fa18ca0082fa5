#pragma once

#include <string_view>

// What src/launch and the library that it preloads into a command's processes, src/preload, agree on.
namespace dryfit::preload {

/// Variables that start with this are handed to every child process, even if its parent drops them.
inline constexpr std::string_view kVariablePrefix = "DRYFIT_RUN_";
inline constexpr std::string_view kLibraryVariable = "DRYFIT_RUN_LIBRARY";  ///< Kept first in LD_PRELOAD.
inline constexpr std::string_view kStartupVariable = "DRYFIT_RUN_STARTUP";  ///< Kept first in PYTHONPATH.
/// The shadow tree, into which file calls are redirected. Without it they are left alone.
inline constexpr std::string_view kShadowVariable = "DRYFIT_RUN_SHADOW";
/// dryfit's own folder, which is written in place.
inline constexpr std::string_view kOwnFolderVariable = "DRYFIT_RUN_OWN_FOLDER";

// The shadow tree mirrors the real one, as far as anything has been changed. It has two kinds of folder.
// - A passage has the sticky bit. It only leads to changes further down, and whatever it lacks is the real folder's.
// - A full folder lists all that the command sees there, so a name that it lacks has been deleted. Each unchanged
//   entry is a pointer: a symbolic link to the real path, with this prefix. Renaming an old file thus copies nothing.
inline constexpr std::string_view kPointerPrefix = "/././.";

}  // namespace dryfit::preload
