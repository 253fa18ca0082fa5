// The C library's calls that take a path, each sent to its place in the command's view.

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>

#include "sandbox/preload/interpose.h"
#include "sandbox/preload/journal.h"
#include "sandbox/preload/redirected.h"

namespace dryfit::preload {
namespace {

template <typename Result>
Result failure() {
  if constexpr (std::is_pointer_v<Result>)
    return nullptr;
  else
    return -1;
}

bool follows(int at_flags) { return (at_flags & AT_SYMLINK_NOFOLLOW) == 0; }
bool is_exclusive(int flags) { return (flags & O_CREAT) != 0 && (flags & O_EXCL) != 0; }
bool open_follows(int flags) { return (flags & O_NOFOLLOW) == 0 && !is_exclusive(flags); }

Use use_of(int flags) {
  if ((flags & O_PATH) != 0) return Use::look;
  if ((flags & O_TMPFILE) == O_TMPFILE) return Use::change;
  if (is_exclusive(flags)) return Use::create;
  if ((flags & O_TRUNC) != 0) return Use::overwrite;
  return (flags & (O_ACCMODE | O_CREAT)) == O_RDONLY ? Use::read : Use::write;
}

Use use_of(std::string_view mode) {
  if (mode.starts_with('w')) return mode.find('x') == std::string_view::npos ? Use::overwrite : Use::create;
  return mode.starts_with('a') || mode.find('+') != std::string_view::npos ? Use::write : Use::read;
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses, bugprone-reserved-identifier, readability-identifier-naming)

// In `arguments`, `to` is the redirected `path`. It is absolute, so the folder can be passed on as it is.
#define REDIRECT(Result, name, parameters, folder, use, follows_link, arguments) \
  DRYFIT_INTERPOSE(Result, name, parameters) {                                   \
    const Redirected redirected(folder, path, use, follows_link);                \
    const char* const to = redirected.c_str();                                   \
    return redirected ? DRYFIT_NEXT(name) arguments : failure<Result>();         \
  }
#define REDIRECT_WITH_64(Result, name, ...) REDIRECT(Result, name, __VA_ARGS__) REDIRECT(Result, name##64, __VA_ARGS__)

// Landlock does not guard attributes, so a change through a descriptor that was opened for reading is dropped.
#define SPARE(name, parameters, arguments) \
  DRYFIT_INTERPOSE(int, name, parameters) { return is_users_own(file) ? 0 : DRYFIT_NEXT(name) arguments; }

DRYFIT_INTERPOSE(int, openat, (int at, const char* path, int flags, ...)) {
  std::va_list more;
  va_start(more, flags);
  const mode_t mode = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(more, mode_t) : 0;
  va_end(more);
  const Redirected redirected(at, path, use_of(flags), open_follows(flags));
  if (use_of(flags) == Use::write && (flags & O_RDWR) != 0) record_use(at, path, Use::read);  // As a database does.
  return redirected ? DRYFIT_NEXT(openat)(at, redirected.c_str(), flags, mode) : -1;
}

// On 64-bit Linux, an optional integer is passed just like one that is declared.
#define OPEN(name)                                                          \
  DRYFIT_INTERPOSE(int, name, (const char* path, int flags, mode_t mode)) { \
    return interposed_openat(AT_FDCWD, path, flags, mode);                  \
  }
#define OPEN_AT(name)                                                               \
  DRYFIT_INTERPOSE(int, name, (int at, const char* path, int flags, mode_t mode)) { \
    return interposed_openat(at, path, flags, mode);                                \
  }

// Programs that were built for a C library before 2.33 call these for `stat`.
#define OLD_STAT(name, parameters, at, flags)                                                     \
  DRYFIT_INTERPOSE(int, name, parameters) { return interposed_fstatat(at, path, result, flags); } \
  DRYFIT_INTERPOSE(int, name##64, parameters) { return interposed_fstatat(at, path, result, flags); }

DRYFIT_INTERPOSE(int, fstatat, (int at, const char* path, void* result, int flags)) {
  const Redirected redirected(at, path, Use::look, follows(flags));
  return redirected ? static_cast<int>(::syscall(SYS_newfstatat, at, redirected.c_str(), result, flags)) : -1;
}

// clang-format off
OPEN(open) OPEN(open64) OPEN(__open_2) OPEN(__open64_2) OPEN_AT(openat64) OPEN_AT(__openat_2) OPEN_AT(__openat64_2)
OLD_STAT(__xstat, (int, const char* path, void* result), AT_FDCWD, 0)
OLD_STAT(__lxstat, (int, const char* path, void* result), AT_FDCWD, AT_SYMLINK_NOFOLLOW)
OLD_STAT(__fxstatat, (int, int at, const char* path, void* result, int flags), at, flags)

REDIRECT_WITH_64(int, creat, (const char* path, mode_t mode), AT_FDCWD, Use::overwrite, true, (to, mode))
REDIRECT_WITH_64(FILE*, fopen, (const char* path, const char* mode), AT_FDCWD, use_of(mode), true, (to, mode))
REDIRECT_WITH_64(FILE*, freopen, (const char* path, const char* mode, FILE* file), AT_FDCWD, use_of(mode), true,
                 (to, mode, file))
REDIRECT(void*, opendir, (const char* path), AT_FDCWD, Use::read, true, (to))
REDIRECT_WITH_64(int, scandir, (const char* path, void* list, void* keep, void* order), AT_FDCWD, Use::read, true,
                 (to, list, keep, order))
REDIRECT(int, chdir, (const char* path), AT_FDCWD, Use::look, true, (to))

REDIRECT_WITH_64(int, stat, (const char* path, void* result), AT_FDCWD, Use::look, true, (to, result))
REDIRECT_WITH_64(int, lstat, (const char* path, void* result), AT_FDCWD, Use::look, false, (to, result))
REDIRECT_WITH_64(int, statfs, (const char* path, void* result), AT_FDCWD, Use::look, true, (to, result))
REDIRECT_WITH_64(int, statvfs, (const char* path, void* result), AT_FDCWD, Use::look, true, (to, result))
REDIRECT(int, fstatat64, (int at, const char* path, void* result, int flags), at, Use::look, follows(flags),
         (at, to, result, flags))
REDIRECT(int, statx, (int at, const char* path, int flags, unsigned mask, void* result), at, Use::look, follows(flags),
         (at, to, flags, mask, result))
REDIRECT(int, access, (const char* path, int mode), AT_FDCWD, Use::look, true, (to, mode))
REDIRECT(int, eaccess, (const char* path, int mode), AT_FDCWD, Use::look, true, (to, mode))
REDIRECT(int, euidaccess, (const char* path, int mode), AT_FDCWD, Use::look, true, (to, mode))
REDIRECT(int, faccessat, (int at, const char* path, int mode, int flags), at, Use::look, follows(flags),
         (at, to, mode, flags))
REDIRECT(long, pathconf, (const char* path, int name), AT_FDCWD, Use::look, true, (to, name))

REDIRECT(int, mkdir, (const char* path, mode_t mode), AT_FDCWD, Use::create, false, (to, plain_mode(mode)))
REDIRECT(int, mkdirat, (int at, const char* path, mode_t mode), at, Use::create, false, (at, to, plain_mode(mode)))
REDIRECT(int, mkfifo, (const char* path, mode_t mode), AT_FDCWD, Use::create, false, (to, mode))
REDIRECT(int, mkfifoat, (int at, const char* path, mode_t mode), at, Use::create, false, (at, to, mode))
REDIRECT(int, mknod, (const char* path, mode_t mode, dev_t device), AT_FDCWD, Use::create, false, (to, mode, device))
REDIRECT(int, mknodat, (int at, const char* path, mode_t mode, dev_t device), at, Use::create, false,
         (at, to, mode, device))
REDIRECT(int, posix_spawn_file_actions_addopen, (void* actions, int file, const char* path, int flags, mode_t mode),
         AT_FDCWD, use_of(flags), open_follows(flags), (actions, file, to, flags, mode))
REDIRECT(int, symlink, (const char* target, const char* path), AT_FDCWD, Use::create, false, (target, to))
REDIRECT(int, symlinkat, (const char* target, int at, const char* path), at, Use::create, false, (target, at, to))
REDIRECT(int, unlink, (const char* path), AT_FDCWD, Use::replace, false, (to))
REDIRECT(int, unlinkat, (int at, const char* path, int flags), at, Use::replace, false, (at, to, flags))
REDIRECT(int, rmdir, (const char* path), AT_FDCWD, Use::replace, false, (to))
REDIRECT(int, remove, (const char* path), AT_FDCWD, Use::replace, false, (to))

REDIRECT_WITH_64(int, truncate, (const char* path, off_t size), AT_FDCWD, Use::change, true, (to, size))
REDIRECT(int, chmod, (const char* path, mode_t mode), AT_FDCWD, Use::change, true, (to, plain_mode(mode)))
REDIRECT(int, lchmod, (const char* path, mode_t mode), AT_FDCWD, Use::change, false, (to, plain_mode(mode)))
REDIRECT(int, fchmodat, (int at, const char* path, mode_t mode, int flags), at, Use::change, follows(flags),
         (at, to, plain_mode(mode), flags))
REDIRECT(int, chown, (const char* path, uid_t user, gid_t group), AT_FDCWD, Use::change, true, (to, user, group))
REDIRECT(int, lchown, (const char* path, uid_t user, gid_t group), AT_FDCWD, Use::change, false, (to, user, group))
REDIRECT(int, fchownat, (int at, const char* path, uid_t user, gid_t group, int flags), at, Use::change,
         follows(flags), (at, to, user, group, flags))
REDIRECT(int, utime, (const char* path, const void* times), AT_FDCWD, Use::change, true, (to, times))
REDIRECT(int, utimes, (const char* path, const void* times), AT_FDCWD, Use::change, true, (to, times))
REDIRECT(int, lutimes, (const char* path, const void* times), AT_FDCWD, Use::change, false, (to, times))
REDIRECT(int, utimensat, (int at, const char* path, const void* times, int flags), at, Use::change, follows(flags),
         (at, to, times, flags))

#define ATTRIBUTES(prefix, follows_link)                                                                             \
  REDIRECT(ssize_t, prefix##getxattr, (const char* path, const char* name, void* value, size_t size), AT_FDCWD,      \
           Use::look, follows_link, (to, name, value, size))                                                         \
  REDIRECT(ssize_t, prefix##listxattr, (const char* path, char* list, size_t size), AT_FDCWD, Use::look,             \
           follows_link, (to, list, size))                                                                           \
  REDIRECT(int, prefix##setxattr, (const char* path, const char* name, const void* value, size_t size, int flags),   \
           AT_FDCWD, Use::change, follows_link, (to, name, value, size, flags))                                      \
  REDIRECT(int, prefix##removexattr, (const char* path, const char* name), AT_FDCWD, Use::change, follows_link,      \
           (to, name))
ATTRIBUTES(, true) ATTRIBUTES(l, false)

SPARE(fchmod, (int file, mode_t mode), (file, plain_mode(mode)))
SPARE(fchown, (int file, uid_t user, gid_t group), (file, user, group))
SPARE(futimens, (int file, const void* times), (file, times))
SPARE(futimes, (int file, const void* times), (file, times))
SPARE(fsetxattr, (int file, const char* name, const void* value, size_t size, int flags), (file, name, value, size, flags))
SPARE(fremovexattr, (int file, const char* name), (file, name))
    // clang-format on

    DRYFIT_INTERPOSE(int, renameat2, (int from_at, const char* from, int to_at, const char* to, unsigned flags)) {
  const Redirected source(from_at, from, Use::move, false);
  const Redirected destination(to_at, to, (flags & RENAME_EXCHANGE) != 0 ? Use::move : Use::replace, false);
  if (!source || !destination) return -1;
  return static_cast<int>(::syscall(SYS_renameat2, from_at, source.c_str(), to_at, destination.c_str(), flags));
}

DRYFIT_INTERPOSE(int, renameat, (int from_at, const char* from, int to_at, const char* to)) {
  return interposed_renameat2(from_at, from, to_at, to, 0);
}

DRYFIT_INTERPOSE(int, rename, (const char* from, const char* to)) {
  return interposed_renameat(AT_FDCWD, from, AT_FDCWD, to);
}

DRYFIT_INTERPOSE(int, linkat, (int from_at, const char* from, int to_at, const char* to, int flags)) {
  const Redirected source(from_at, from, Use::change, (flags & AT_SYMLINK_FOLLOW) != 0);
  const Redirected destination(to_at, to, Use::create, false);
  return source && destination ? DRYFIT_NEXT(linkat)(from_at, source.c_str(), to_at, destination.c_str(), flags) : -1;
}

DRYFIT_INTERPOSE(int, link, (const char* from, const char* to)) {
  return interposed_linkat(AT_FDCWD, from, AT_FDCWD, to, 0);
}

// NOLINTEND(bugprone-macro-parentheses, bugprone-reserved-identifier, readability-identifier-naming)

}  // namespace dryfit::preload
