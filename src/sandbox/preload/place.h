#pragma once

#include <sys/stat.h>

#include <cstdint>

#include "sandbox/preload/path.h"

// Finding a path in the command's view of the files: the shadow tree over the real one. See contract.h.
namespace dryfit::preload {

/// The value of a variable as the process started with it; empty if it had none.
std::string_view starting_variable(std::string_view name);

/// The root of the shadow tree; empty if file calls are not redirected.
std::string_view shadow_root();

/// The path that the command knows a shadow path by. Any other path is returned as it is.
std::string_view without_shadow_root(std::string_view path);

/// These ask the kernel, past our own functions. `read_link` sets errno if it fails.
bool read_link(const char* path, Path& target);
bool real_status(const char* path, struct stat& status);
bool path_of_descriptor(int descriptor, Path& path);

/// `folder` and `path` are as for openat.
bool make_absolute(int folder, const char* path, Path& absolute);

bool is_passage(const char* shadow_path);

enum class Side : std::uint8_t {
  real,     ///< The user's own file, which must not change, or a name that is free in the user's own folder.
  shadow,   ///< The command's own version, or a name that is free in the shadow tree.
  outside,  ///< For the kernel to find: in /proc, in dryfit's own folder, or under a folder that does not exist.
};

struct Place {
  /// `folder` and `path` are as for openat. Sets errno and leaves `found` false if there are too many links.
  Place(int folder, const char* path, bool follows_last_link);

  Path seen;    ///< Absolute and free of links, as the command sees it.
  Path actual;  ///< Where that is.
  Side side = Side::outside;
  bool found = true;
};

}  // namespace dryfit::preload
