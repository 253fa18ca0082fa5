// Keeps child processes in the run. Scripts often overwrite PYTHONPATH, or give a child an environment of its own.

#include <alloca.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <span>

#include "sandbox/preload/contract.h"
#include "sandbox/preload/interpose.h"
#include "sandbox/preload/redirected.h"

namespace dryfit::preload {
namespace {

using Strings = char* const*;

struct Inherited {
  std::array<char*, 16> variables{};  // As NAME=VALUE.
  std::size_t count = 0;
  std::string_view library;
  std::string_view startup;
};
constinit Inherited inherited;

std::span<char* const> entries_of(Strings strings) {
  std::size_t count = 0;
  while (strings != nullptr && strings[count] != nullptr) ++count;
  return {strings, count};
}

std::string_view name_of(std::string_view entry) { return entry.substr(0, entry.find('=') + 1); }

[[gnu::constructor]] void remember_variables() {
  for (const char* entry : entries_of(environ)) {
    if (std::string_view(entry).starts_with(kVariablePrefix) && inherited.count < inherited.variables.size())
      inherited.variables[inherited.count++] = ::strdup(entry);
  }
  const auto copy = [](std::string_view name) {
    const std::string_view value = starting_variable(name);
    return value.empty() ? value : ::strndup(value.data(), value.size());
  };
  inherited.library = copy(kLibraryVariable);
  inherited.startup = copy(kStartupVariable);
}

/// Calls `start` with the environment, completed. This may run after vfork, so it is built on the stack.
template <typename Start>
int with_our_variables(Strings environment, const Start& start) {
  const std::span<char* const> given = entries_of(environment);
  auto** const first = static_cast<char**>(alloca((given.size() + inherited.count + 3) * sizeof(char*)));
  char** last = std::ranges::copy(given, first).out;
  const auto slot_of = [&](std::string_view name) {
    return std::find_if(first, last, [&](std::string_view entry) { return entry.starts_with(name); });
  };
  for (char* variable : std::span(inherited.variables).first(inherited.count)) {
    if (slot_of(name_of(variable)) == last) *last++ = variable;
  }
  using List = std::pair<std::string_view, std::string_view>;
  for (const auto& [name, ours] : {List{"LD_PRELOAD=", inherited.library}, List{"PYTHONPATH=", inherited.startup}}) {
    char** const slot = slot_of(name);
    const std::string_view theirs = slot == last ? "" : *slot + name.size();
    if (ours.empty() || theirs.starts_with(ours)) continue;
    char* end = *slot = static_cast<char*>(alloca(name.size() + ours.size() + theirs.size() + 2));
    for (const std::string_view part : {name, ours, std::string_view(theirs.empty() ? "" : ":"), theirs})
      end = std::ranges::copy(part, end).out;
    *end = '\0';
    if (slot == last) ++last;
  }
  *last = nullptr;
  return start(first);
}

/// The C library's own search would miss a program that the command has made.
bool find_program(std::string_view name, Path& found) {
  if (shadow_root().empty() || name.find('/') != std::string_view::npos) return false;
  for (std::string_view folders = starting_variable("PATH"); !folders.empty();) {
    const std::string_view folder = folders.substr(0, folders.find(':'));
    folders.remove_prefix(std::min(folder.size() + 1, folders.size()));
    found.assign(folder.empty() ? "." : folder, "/");
    found += name;
    struct stat status{};
    if (::stat(found.c_str(), &status) == 0 && S_ISREG(status.st_mode) && ::access(found.c_str(), X_OK) == 0)
      return true;
  }
  return false;
}

/// Calls `start(program, environment)`. A script learns its own path from `program`, so that changes only if it must.
template <typename Start>
int start_program(const char* path, bool searches, Strings environment, const Start& start) {
  Path in_search_path;
  if (searches && find_program(path, in_search_path)) path = in_search_path.c_str();
  const bool is_bare_name = searches && std::strchr(path, '/') == nullptr;
  const Redirected redirected(AT_FDCWD, is_bare_name ? nullptr : path, Use::read, true);
  struct stat given{};
  struct stat found{};
  const bool is_same = is_bare_name || (::syscall(SYS_newfstatat, AT_FDCWD, path, &given, 0) == 0 &&
                                        real_status(redirected.c_str(), found) && given.st_ino == found.st_ino);
  return with_our_variables(environment,
                            [&](Strings completed) { return start(is_same ? path : redirected.c_str(), completed); });
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses, readability-identifier-naming)

DRYFIT_INTERPOSE(int, execve, (const char* path, Strings words, Strings environment)) {
  return start_program(path, false, environment, [&](const char* program, Strings completed) {
    return static_cast<int>(::syscall(SYS_execve, program, words, completed));
  });
}

DRYFIT_INTERPOSE(int, execvpe, (const char* path, Strings words, Strings environment)) {
  return start_program(path, true, environment, [&](const char* program, Strings completed) {
    return DRYFIT_NEXT(execvpe)(program, words, completed);
  });
}

DRYFIT_INTERPOSE(int, execv, (const char* path, Strings words)) { return interposed_execve(path, words, environ); }
DRYFIT_INTERPOSE(int, execvp, (const char* path, Strings words)) { return interposed_execvpe(path, words, environ); }

#define SPAWN(name, searches)                                                                                          \
  DRYFIT_INTERPOSE(                                                                                                    \
      int, name,                                                                                                       \
      (pid_t * id, const char* path, const void* actions, const void* settings, Strings words, Strings environment)) { \
    return start_program(path, searches, environment, [&](const char* program, Strings completed) {                    \
      return DRYFIT_NEXT(name)(id, program, actions, settings, words, completed);                                      \
    });                                                                                                                \
  }

// clang-format off
SPAWN(posix_spawn, false) SPAWN(posix_spawnp, true)
// clang-format on

// NOLINTEND(bugprone-macro-parentheses, readability-identifier-naming)

}  // namespace dryfit::preload
