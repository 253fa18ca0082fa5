#include "sandbox/preload/journal.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "sandbox/preload/contract.h"

namespace dryfit::preload {
namespace {

constexpr int kMostReads = 100'000;

constinit std::array<char, PATH_MAX> journal{};
constinit bool is_shell = false;
constinit std::atomic<int> reads = 0;

[[gnu::constructor]] void find_journal() {
  starting_variable(kJournalVariable).copy(journal.data(), journal.size() - 1);
  // A shell looks at a file because its script asks. Python's scripts say so themselves.
  const std::string_view name = program_invocation_short_name;
  is_shell = name == "sh" || name == "bash" || name == "dash" || name == "zsh" || name.ends_with(".sh");
}

/// Installed packages are known by the listing of their folder.
bool is_worth_recording(std::string_view path) {
  const auto has = [&](std::string_view part) { return path.find(part) != std::string_view::npos; };
  if (has("/lib/python3") && !path.ends_with("-packages")) return false;
  return !has("-packages/") && !has("/__pycache__") && !is_within(path, "/proc") && !is_within(path, "/sys") &&
         (!is_within(path, "/dev") || (is_within(path, "/dev/shm") && !has("/nccl-")));
}

void append(Touch touch, const Path& path) {
  const auto file = static_cast<int>(::syscall(SYS_openat, AT_FDCWD, journal.data(), O_WRONLY | O_APPEND | O_CLOEXEC));
  const std::array parts{iovec{&touch, 1}, iovec{const_cast<char*>(path.c_str()), std::strlen(path.c_str()) + 1}};
  // A journal with a gap, as on a full disk, must not be believed.
  if (::writev(file, parts.data(), parts.size()) != static_cast<ssize_t>(1 + parts[1].iov_len)) {
    ::syscall(SYS_unlinkat, AT_FDCWD, journal.data(), 0);
    journal[0] = '\0';
  }
  if (file >= 0) ::close(file);
}

Touch touch_of(int folder, const char* path, Use use) {
  if (use == Use::look) {
    struct stat status{};
    return real_status(Place(folder, path, true).actual.c_str(), status) ? Touch::read : Touch::asked;
  }
  if (use == Use::read) return Touch::read;
  return use == Use::write ? Touch::extended : Touch::written;
}

}  // namespace

void record_use(int folder, const char* path, Use use) {
  if (journal[0] == '\0' || path == nullptr || std::strcmp(path, journal.data()) == 0 ||
      (use == Use::look && !is_shell) || (use <= Use::read && reads > kMostReads))
    return;
  const int error = errno;
  if (Path absolute; make_absolute(folder, path, absolute) && is_worth_recording(absolute.view()))
    append(use <= Use::read && ++reads > kMostReads ? Touch::too_many : touch_of(folder, path, use), absolute);
  errno = error;
}

}  // namespace dryfit::preload
