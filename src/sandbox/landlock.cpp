#include <fcntl.h>
#include <linux/landlock.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "sandbox/forms.h"

namespace dryfit::sandbox {
namespace {

// Older headers lack these two.
constexpr std::uint64_t kMoveBetweenFolders = 1ULL << 13;  // From Landlock's version 2.
constexpr std::uint64_t kTruncate = 1ULL << 14;            // From version 3.
constexpr std::uint64_t kWrite = LANDLOCK_ACCESS_FS_WRITE_FILE;
constexpr std::uint64_t kChangeNames =
    LANDLOCK_ACCESS_FS_REMOVE_DIR | LANDLOCK_ACCESS_FS_REMOVE_FILE | LANDLOCK_ACCESS_FS_MAKE_CHAR |
    LANDLOCK_ACCESS_FS_MAKE_DIR | LANDLOCK_ACCESS_FS_MAKE_REG | LANDLOCK_ACCESS_FS_MAKE_SOCK |
    LANDLOCK_ACCESS_FS_MAKE_FIFO | LANDLOCK_ACCESS_FS_MAKE_BLOCK | LANDLOCK_ACCESS_FS_MAKE_SYM;

}  // namespace

void refuse_other_writes(const Scratch& scratch) {
  const auto version =
      checked(::syscall(SYS_landlock_create_ruleset, nullptr, 0, LANDLOCK_CREATE_RULESET_VERSION), "Landlock");
  const std::uint64_t contents = kWrite | (version >= 3 ? kTruncate : 0);
  const std::uint64_t everything = contents | kChangeNames | (version >= 2 ? kMoveBetweenFolders : 0);
  const landlock_ruleset_attr handled{.handled_access_fs = everything};
  const Descriptor rules(
      static_cast<int>(checked(::syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0), "Landlock")));
  const auto allow = [&](const fs::path& path, std::uint64_t access) {
    const Descriptor file(::open(path.c_str(), O_PATH | O_CLOEXEC));
    const landlock_path_beneath_attr rule{.allowed_access = access, .parent_fd = file.number()};
    ::syscall(SYS_landlock_add_rule, rules.number(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0);  // Failing allows less.
  };
  allow(scratch.own_folder(), everything);
  allow("/dev/shm", everything);  // The C library makes semaphores and shared memory there, past our library.
  for (const char* path : {"/dev", "/proc", "/proc/self/fd/1", "/proc/self/fd/2"}) allow(path, contents);
  checked(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "Landlock");
  checked(::syscall(SYS_landlock_restrict_self, rules.number(), 0), "Landlock");
}

}  // namespace dryfit::sandbox
