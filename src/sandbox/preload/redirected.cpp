// The changes to the shadow tree. All go straight to the kernel, past our own functions.

#include "sandbox/preload/redirected.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "sandbox/preload/contract.h"
#include "sandbox/preload/journal.h"

namespace dryfit::preload {
namespace {

class Descriptor {
 public:
  Descriptor(const char* path, int flags, mode_t mode = 0600)
      : number_(static_cast<int>(::syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, mode))) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    const int error = errno;
    ::flock(number_, LOCK_UN);  // Closing would not unlock it if another thread has forked meanwhile.
    ::close(number_);
    errno = error;
  }
  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

constexpr std::string_view kUnfinished = ".dryfit-unfinished";

/// Calls `visit(name)` on each entry, until it returns false.
template <typename Visit>
bool for_each_entry(const char* folder, const Visit& visit) {
  const Descriptor listing(folder, O_RDONLY | O_DIRECTORY);
  alignas(dirent64) std::array<char, 2048> entries{};
  while (listing.number() >= 0) {
    const auto size = ::syscall(SYS_getdents64, listing.number(), entries.data(), entries.size());
    if (size <= 0) return size == 0;
    for (std::int64_t offset = 0; offset < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(entries.data() + offset);
      offset += entry->d_reclen;
      const std::string_view name = entry->d_name;
      if (name != "." && name != ".." && !visit(name)) return false;
    }
  }
  return false;
}

/// Other processes see either the pointer or what replaces it, except where the file system cannot exchange names.
bool put_in_place(const Path& made, const Path& mirror) {
  const auto rename = [&](unsigned flags) {
    return ::syscall(SYS_renameat2, AT_FDCWD, made.c_str(), AT_FDCWD, mirror.c_str(), flags) == 0;
  };
  if (rename(0)) return true;
  if (rename(RENAME_EXCHANGE)) return ::syscall(SYS_unlinkat, AT_FDCWD, made.c_str(), 0) == 0;
  return ::syscall(SYS_unlinkat, AT_FDCWD, mirror.c_str(), 0) == 0 && rename(0);
}

Path unfinished_beside(Path mirror) {
  mirror.go_up();
  return (mirror += "/") += kUnfinished;
}

bool make_passages(std::string_view seen) {
  for (std::size_t end = 0; end < seen.size();) {
    end = std::min(seen.find('/', end + 1), seen.size());
    const Path mirror(shadow_root(), seen.substr(0, end));
    struct stat status{};
    if (real_status(mirror.c_str(), status) && S_ISDIR(status.st_mode)) continue;
    const Path made = unfinished_beside(mirror);
    if (::syscall(SYS_mkdirat, AT_FDCWD, made.c_str(), S_ISVTX | S_IRWXU) != 0 || !put_in_place(made, mirror))
      return false;
  }
  return true;
}

bool make_full(std::string_view seen) {
  const Path real(seen);
  Path mirror(shadow_root(), seen);
  if (!make_passages(seen)) return false;
  if (!is_passage(mirror.c_str())) return true;
  const Descriptor folder(mirror.c_str(), O_PATH);
  const auto add_pointer = [&](std::string_view name) {
    Path target(kPointerPrefix, seen);
    (target += "/") += name;
    return ::syscall(SYS_symlinkat, target.c_str(), folder.number(), Path(name).c_str()) == 0 || errno == EEXIST;
  };
  struct stat status{};
  return real_status(real.c_str(), status) && for_each_entry(real.c_str(), add_pointer) &&
         ::syscall(SYS_fchmodat, AT_FDCWD, mirror.c_str(), (status.st_mode & ACCESSPERMS) | S_IRWXU) == 0;
}

/// A folder is found by its real path, so none may stay a pointer or a passage inside a folder that moves.
bool make_all_full(Path& seen) {
  if (!make_full(seen.view())) return false;
  return for_each_entry(Path(shadow_root(), seen.view()).c_str(), [&](std::string_view name) {
    (seen += "/") += name;
    struct stat status{};
    const bool is_folder = [&] {
      const Place place(AT_FDCWD, seen.c_str(), false);
      return place.side != Side::outside && real_status(place.actual.c_str(), status) && S_ISDIR(status.st_mode);
    }();
    const bool is_done = !is_folder || make_all_full(seen);
    seen.go_up();
    return is_done;
  });
}

bool copy_file(const Path& real, const struct stat& status, const Path& mirror, bool with_contents) {
  const Path made = unfinished_beside(mirror);
  ::syscall(SYS_unlinkat, AT_FDCWD, made.c_str(), 0);  // A process that was killed may have left one.
  Path target;
  if (read_link(real.c_str(), target))
    return ::syscall(SYS_symlinkat, target.c_str(), AT_FDCWD, made.c_str()) == 0 && put_in_place(made, mirror);
  const Descriptor from(real.c_str(), O_RDONLY);
  const Descriptor to(made.c_str(), O_WRONLY | O_CREAT | O_EXCL);
  ssize_t copied = with_contents ? 1 : 0;
  while (copied > 0) copied = ::sendfile(to.number(), from.number(), nullptr, INT_MAX);
  const std::array times{status.st_atim, status.st_mtim};
  return copied == 0 && ::syscall(SYS_fchmod, to.number(), status.st_mode & ACCESSPERMS) == 0 &&
         ::syscall(SYS_utimensat, to.number(), nullptr, times.data(), 0) == 0 && put_in_place(made, mirror);
}

/// Whether the real call can be made on the place as it is: it changes nothing of the user's, or it fails.
bool is_ready(const Place& place, Use use) {
  if (use <= Use::read || place.side == Side::outside) return true;
  struct stat status{};
  if (!real_status(place.actual.c_str(), status))
    return place.side == Side::shadow || use == Use::change || use == Use::move || errno != ENOENT;
  if (use == Use::create) return true;
  if (S_ISDIR(status.st_mode)) return use == Use::write || use == Use::overwrite;
  const bool is_device_or_pipe = !S_ISREG(status.st_mode) && !S_ISLNK(status.st_mode);
  return place.side == Side::shadow || (is_device_or_pipe && (use == Use::write || use == Use::overwrite));
}

bool make_ready(Place& place, Use use) {
  Path parent = place.seen;
  parent.go_up();
  const Path mirror(shadow_root(), place.seen.view());
  struct stat status{};
  const bool exists = real_status(place.actual.c_str(), status);
  if (!make_full(parent.view())) return false;
  if (exists && S_ISDIR(status.st_mode)) {
    if (!(use == Use::move ? make_all_full(place.seen) : make_full(place.seen.view()))) return false;
  } else if (exists && use != Use::replace && use != Use::move) {
    const bool has_contents = S_ISREG(status.st_mode) && use != Use::overwrite;
    if (!copy_file(place.actual, status, mirror, has_contents)) return false;
  }
  place.actual = mirror;
  place.side = Side::shadow;
  return true;
}

}  // namespace

Redirected::Redirected(int folder, const char* path, Use use, bool follows_last_link) : given_(path) {
  if (path == nullptr || path[0] == '\0') return;
  record_use(folder, path, use);
  if (shadow_root().empty()) return;
  const int error = errno;
  is_ready_ = place_.emplace(folder, path, follows_last_link).found;
  if (is_ready_ && !is_ready(*place_, use)) {
    const Descriptor lock(Path(shadow_root(), ".lock").c_str(), O_RDWR | O_CREAT);
    while (::flock(lock.number(), LOCK_EX) != 0 && errno == EINTR) continue;
    place_.emplace(folder, path, follows_last_link);  // Another process may have been first.
    is_ready_ = is_ready(*place_, use) || make_ready(*place_, use);
  }
  if (!is_ready_) return;
  if (use <= Use::read && place_->side == Side::shadow && is_passage(place_->actual.c_str()))
    place_->actual = place_->seen;
  const bool must_be_folder = std::string_view(path).ends_with('/') && place_->side != Side::outside;
  if (must_be_folder) place_->actual += "/";
  errno = error;
}

bool is_users_own(int descriptor) {
  Path path;
  if (shadow_root().empty() || !path_of_descriptor(descriptor, path) || is_within(path.view(), shadow_root()))
    return false;
  struct stat status{};
  return Place(AT_FDCWD, path.c_str(), false).side != Side::outside && real_status(path.c_str(), status);
}

}  // namespace dryfit::preload
