#pragma once

#include <optional>

#include "sandbox/preload/place.h"

namespace dryfit::preload {

/// What a call is about to do with its path.
enum class Use : std::uint8_t {
  look,  ///< At its name or attributes only.
  read,
  change,     ///< Its contents or attributes, so an old file is copied first.
  write,      ///< Like `change`, but it may also create the file.
  overwrite,  ///< Like `write`, but the old contents are dropped, so they need no copy.
  create,     ///< A name that must be free.
  replace,    ///< The name is deleted, or given to something else.
  move,       ///< The name and all that is under it.
};

/// The path to give the real call in place of the command's own, with the shadow tree made ready for that use.
class Redirected {
 public:
  Redirected(int folder, const char* path, Use use, bool follows_last_link);

  /// If not, errno says why, and the call must fail.
  explicit operator bool() const { return is_ready_; }
  [[nodiscard]] const char* c_str() const { return place_ ? place_->actual.c_str() : given_; }

 private:
  const char* given_;
  std::optional<Place> place_;
  bool is_ready_ = true;
};

/// Whether the descriptor is open on one of the user's own files or folders, whose attributes must not change.
bool is_users_own(int descriptor);

/// A folder's sticky bit marks a passage, so the command may not set it.
inline mode_t plain_mode(mode_t mode) { return shadow_root().empty() ? mode : mode & ~mode_t{S_ISVTX}; }

}  // namespace dryfit::preload
