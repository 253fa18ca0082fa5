// The C library's calls that give a path back, or take one inside something else.

#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <cstdlib>

#include "sandbox/preload/gate.h"
#include "sandbox/preload/interpose.h"
#include "sandbox/preload/redirected.h"

namespace dryfit::preload {
namespace {

char* hide_shadow_root(char* path) {
  if (path == nullptr) return nullptr;
  const std::string_view seen = without_shadow_root(path);
  std::memmove(path, seen.data(), seen.size() + 1);  // NOLINT(bugprone-suspicious-stringview-data-usage)
  return path;
}

/// Runs a call that replaces the Xs near the end of `pattern`, and copies its choice back.
template <typename Make>
int make_temporary(char* pattern, int suffix_size, const Make& make) {
  const Redirected redirected(AT_FDCWD, pattern, Use::create, false);
  if (!redirected) return -1;
  Path made(redirected.c_str());
  const int result = make(made.buffer());
  const std::size_t changed = std::string_view("XXXXXX").size() + static_cast<std::size_t>(suffix_size);
  if (result >= 0) made.view().copy(pattern + std::strlen(pattern) - changed, changed, made.size() - changed);
  return result;
}

template <typename Call>
int with_socket_address(const sockaddr* address, socklen_t size, Use use, const Call& call) {
  constexpr std::size_t kPathOffset = offsetof(sockaddr_un, sun_path);
  const auto* given = reinterpret_cast<const sockaddr_un*>(address);
  if (shadow_root().empty() || address == nullptr || size <= kPathOffset || address->sa_family != AF_UNIX ||
      given->sun_path[0] == '\0')
    return call(address, size);
  const Redirected redirected(AT_FDCWD, Path({given->sun_path, size - kPathOffset}).c_str(), use, use == Use::look);
  if (!redirected) return -1;
  sockaddr_un moved{.sun_family = AF_UNIX};
  Path path(redirected.c_str());
  int folder = -1;
  if (path.size() < sizeof moved.sun_path) {
    path.view().copy(moved.sun_path, path.size());
  } else {
    // An address is short, so a long path goes through a descriptor of its folder.
    path.go_up();
    folder = static_cast<int>(::syscall(SYS_openat, AT_FDCWD, path.c_str(), O_PATH | O_CLOEXEC));
    std::snprintf(moved.sun_path, sizeof moved.sun_path, "/proc/%d/fd/%d%s", ::getpid(), folder,
                  redirected.c_str() + path.size());
  }
  const int result = call(reinterpret_cast<const sockaddr*>(&moved), sizeof moved);
  // A listener tells others its address, which must go on working.
  if (folder >= 0 && use == Use::look) ::close(folder);
  return result;
}

/// A signal may end the wait for the gate's answer, where callers believe that an interrupted `connect` goes on.
bool has_not_begun(int socket) {
  tcp_info state{.tcpi_state = TCP_CLOSE};
  socklen_t size = sizeof state;
  ::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &state, &size);
  errno = EINTR;
  return state.tcpi_state == TCP_CLOSE;
}

[[gnu::noinline]] const char* library_path(const char* path) {
  if (shadow_root().empty() || path == nullptr || std::strchr(path, '/') == nullptr || path[0] == '$') return path;
  const Place place(AT_FDCWD, path, true);
  if (place.side != Side::shadow) return path;
  static thread_local constinit std::array<char, PATH_MAX + 1> kept{};
  kept[place.actual.view().copy(kept.data(), PATH_MAX)] = '\0';
  return kept.data();
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses, bugprone-reserved-identifier, readability-identifier-naming)

DRYFIT_INTERPOSE(char*, getcwd, (char* buffer, size_t size)) {
  return hide_shadow_root(DRYFIT_NEXT(getcwd)(buffer, size));
}

DRYFIT_INTERPOSE(char*, realpath, (const char* path, char* buffer)) {
  const Redirected redirected(AT_FDCWD, path, Use::look, true);
  if (!redirected) return nullptr;
  // Asking for `realpath` by name could give its oldest version, which needs a buffer.
  char* const found = ::canonicalize_file_name(redirected.c_str());
  if (found == nullptr) return nullptr;
  Path seen(hide_shadow_root(found));
  std::free(found);  // NOLINT(*-no-malloc)
  if (!shadow_root().empty()) {
    const Place place(AT_FDCWD, path, true);
    if (place.side != Side::outside) seen = place.seen;
  }
  return buffer == nullptr ? ::strdup(seen.c_str()) : std::strcpy(buffer, seen.c_str());  // NOLINT(*strcpy)
}

DRYFIT_INTERPOSE(char*, __realpath_chk, (const char* path, char* buffer, size_t)) {
  return interposed_realpath(path, buffer);
}

DRYFIT_INTERPOSE(ssize_t, readlinkat, (int at, const char* path, char* buffer, size_t size)) {
  const Redirected redirected(at, path, Use::look, false);
  Path target;
  const ssize_t length = redirected ? DRYFIT_NEXT(readlinkat)(at, redirected.c_str(), target.buffer(), PATH_MAX) : -1;
  if (length < 0) return -1;
  target.cut(static_cast<std::size_t>(length));
  return static_cast<ssize_t>(without_shadow_root(target.view()).copy(buffer, size));
}

DRYFIT_INTERPOSE(ssize_t, readlink, (const char* path, char* buffer, size_t size)) {
  return interposed_readlinkat(AT_FDCWD, path, buffer, size);
}

// A pointer is listed as a link. With no type given, the caller asks `lstat`, which looks through it.
#define READ_FOLDER(name)                                                                                  \
  DRYFIT_INTERPOSE(dirent*, name, (DIR * folder)) {                                                        \
    dirent* const entry = DRYFIT_NEXT(name)(folder);                                                       \
    if (entry != nullptr && entry->d_type == DT_LNK && !shadow_root().empty()) entry->d_type = DT_UNKNOWN; \
    return entry;                                                                                          \
  }

DRYFIT_INTERPOSE(int, mkostemps, (char* pattern, int suffix_size, int flags)) {
  return make_temporary(pattern, suffix_size,
                        [&](char* path) { return DRYFIT_NEXT(mkostemps)(path, suffix_size, flags); });
}

DRYFIT_INTERPOSE(char*, mkdtemp, (char* pattern)) {
  const auto make = [](char* path) { return DRYFIT_NEXT(mkdtemp)(path) == nullptr ? -1 : 0; };
  return make_temporary(pattern, 0, make) == 0 ? pattern : nullptr;
}

#define TEMPORARY(name, parameters, suffix_size, flags) \
  DRYFIT_INTERPOSE(int, name, parameters) { return interposed_mkostemps(pattern, suffix_size, flags); }
#define NAMELESS(name)                                                                   \
  DRYFIT_INTERPOSE(FILE*, name, ()) {                                                    \
    if (shadow_root().empty()) return DRYFIT_NEXT(name)();                               \
    Path pattern(P_tmpdir "/tmpfXXXXXX");                                                \
    const int file = interposed_mkostemps(pattern.buffer(), 0, 0);                       \
    return file < 0 || ::unlink(pattern.c_str()) != 0 ? nullptr : ::fdopen(file, "w+b"); \
  }

// clang-format off
READ_FOLDER(readdir) READ_FOLDER(readdir64) NAMELESS(tmpfile) NAMELESS(tmpfile64)
TEMPORARY(mkstemp, (char* pattern), 0, 0) TEMPORARY(mkstemp64, (char* pattern), 0, 0)
TEMPORARY(mkostemp, (char* pattern, int flags), 0, flags) TEMPORARY(mkostemp64, (char* pattern, int flags), 0, flags)
TEMPORARY(mkstemps, (char* pattern, int size), size, 0) TEMPORARY(mkstemps64, (char* pattern, int size), size, 0)
TEMPORARY(mkostemps64, (char* pattern, int size, int flags), size, flags)
    // clang-format on

    DRYFIT_INTERPOSE(int, bind, (int socket, const sockaddr* address, socklen_t size)) {
  return with_socket_address(address, size, Use::create, [&](const sockaddr* moved, socklen_t length) {
    return DRYFIT_NEXT(bind)(socket, moved, length);
  });
}

DRYFIT_INTERPOSE(int, connect, (int socket, const sockaddr* address, socklen_t size)) {
  return with_socket_address(address, size, Use::look, [&](const sockaddr* moved, socklen_t length) {
    return ask_about_address(gate::Call::Kind::connect, socket, moved, length, [&] {
      int result = DRYFIT_NEXT(connect)(socket, moved, length);
      while (result != 0 && errno == EINTR && has_not_begun(socket))
        result = DRYFIT_NEXT(connect)(socket, moved, length);
      return result;
    });
  });
}

// The C library's own `glob` reads folders past our functions, unless it is given them.
#define GLOB(name)                                                                               \
  DRYFIT_INTERPOSE(int, name, (const char* pattern, int flags, void* on_error, glob_t* found)) { \
    if ((flags & GLOB_ALTDIRFUNC) == 0) {                                                        \
      found->gl_opendir = [](const char* path) -> void* { return ::opendir(path); };             \
      found->gl_readdir = [](void* folder) { return ::readdir(static_cast<DIR*>(folder)); };     \
      found->gl_closedir = [](void* folder) { ::closedir(static_cast<DIR*>(folder)); };          \
      found->gl_stat = ::stat;                                                                   \
      found->gl_lstat = ::lstat;                                                                 \
    }                                                                                            \
    return DRYFIT_NEXT(name)(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);                 \
  }
// clang-format off
GLOB(glob) GLOB(glob64)
    // clang-format on

    // The loader searches the run path of whoever called it, so this must compile to a jump. That takes -O2.
    DRYFIT_INTERPOSE(void*, dlopen, (const char* path, int flags)) {
  return DRYFIT_NEXT(dlopen)(library_path(path), flags);
}

// NOLINTEND(bugprone-macro-parentheses, bugprone-reserved-identifier, readability-identifier-naming)

}  // namespace dryfit::preload
