#include "device/experiments/isolation.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace dryfit::experiments {
namespace {

/// A larger file or mapping that can be written becomes read-only instead.
constexpr std::int64_t kLargestCopyBytes = 16 << 20;

std::vector<int> open_descriptors() {
  std::vector<int> all;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", error))
    all.push_back(std::stoi(entry.path().filename()));
  return all;
}

/// Past the preloaded library, which would note it in the cache's journal.
int open_directly(const std::string& path, int flags) {
  return static_cast<int>(::syscall(SYS_openat, AT_FDCWD, path.c_str(), flags));
}

void replace_descriptor(int descriptor, int other) {
  if (other == descriptor) return;
  ::dup2(other, descriptor);
  ::close(other);
}

void unshare_memory(const void* kept) {
  std::vector<std::pair<char*, std::size_t>> shared;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    void* begin = nullptr;
    void* end = nullptr;
    char dash = 0;
    std::string access;
    std::istringstream(line) >> begin >> dash >> end >> access;
    if (access == "rw-s" && begin != kept)
      shared.emplace_back(static_cast<char*>(begin), static_cast<char*>(end) - static_cast<char*>(begin));
  }
  for (const auto& [begin, bytes] : shared) {
    void* copy = bytes > kLargestCopyBytes
                     ? MAP_FAILED
                     : ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy != MAP_FAILED) std::memcpy(copy, begin, bytes);
    if (copy == MAP_FAILED || ::mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, begin) == MAP_FAILED)
      ::mprotect(begin, bytes, PROT_READ);
  }
}

void drop_signal_handlers() {
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action{};
    if (::sigaction(number, nullptr, &action) == 0 && (action.sa_handler != SIG_IGN || number == SIGCHLD))
      std::ignore = std::signal(number, SIG_DFL);
  }
}

/// A seccomp filter, which answers some system calls in the kernel's place.
class CallFilter {
 public:
  /// With an `error` of 0 the call does nothing, and returns 0.
  void answer(std::initializer_list<long> calls, int error) {
    for (const long call : calls) {
      load(offsetof(seccomp_data, nr));
      skip_unless(BPF_JEQ, call, 1);
      give(error);
    }
  }

  /// The same where an argument passes a test: BPF_JEQ, or BPF_JSET for any of some bits.
  void answer_if(long call, std::size_t argument, std::uint16_t test, long value, int error, bool passes = true) {
    load(offsetof(seccomp_data, nr));
    skip_unless(BPF_JEQ, call, 3);
    load(offsetof(seccomp_data, args) + (argument * sizeof(std::uint64_t)));
    skip_unless(test, value, 1);
    if (!passes) std::swap(code_.back().jt, code_.back().jf);
    give(error);
  }

  bool install() {
    code_.push_back({BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW});
    const sock_fprog program{static_cast<unsigned short>(code_.size()), code_.data()};
    return ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
  }

 private:
  void load(std::size_t offset) {
    code_.push_back({BPF_LD | BPF_W | BPF_ABS, 0, 0, static_cast<std::uint32_t>(offset)});
  }
  void skip_unless(std::uint16_t test, long value, std::uint8_t lines) {
    code_.push_back({static_cast<std::uint16_t>(BPF_JMP | test | BPF_K), 0, lines, static_cast<std::uint32_t>(value)});
  }
  void give(int error) {
    code_.push_back({BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | static_cast<std::uint32_t>(error)});
  }

  std::vector<sock_filter> code_;
};

bool filter_calls() {
  constexpr long kWrites = O_WRONLY | O_RDWR | O_CREAT | O_TRUNC;
  CallFilter filter;
  // A file that is opened for writing is thus descriptor 0, which is /dev/null and never closes.
  filter.answer_if(SYS_openat, 2, BPF_JSET, kWrites, 0);
  filter.answer_if(SYS_close, 0, BPF_JEQ, 0, 0);
  filter.answer({SYS_mkdirat,   SYS_mknodat,  SYS_unlinkat,  SYS_renameat,  SYS_renameat2, SYS_linkat,    SYS_symlinkat,
                 SYS_fchmod,    SYS_fchmodat, SYS_fchown,    SYS_fchownat,  SYS_utimensat, SYS_truncate,  SYS_ftruncate,
                 SYS_fallocate, SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_fsync,     SYS_fdatasync, SYS_flock},
                0);
  for (const long lock : {F_SETLK, F_SETLKW, F_OFD_SETLK, F_OFD_SETLKW})
    filter.answer_if(SYS_fcntl, 1, BPF_JEQ, lock, 0);
  filter.answer({SYS_socket, SYS_connect, SYS_execve, SYS_execveat, SYS_kill, SYS_rt_sigqueueinfo,
                 SYS_pidfd_send_signal, SYS_shmat, SYS_semop, SYS_msgsnd, SYS_msgrcv, SYS_io_uring_setup},
                EPERM);
  filter.answer_if(SYS_tgkill, 0, BPF_JEQ, ::getpid(), EPERM, /*passes=*/false);
  filter.answer_if(SYS_clone, 0, BPF_JSET, CLONE_THREAD, EPERM, /*passes=*/false);
  filter.answer({SYS_clone3, SYS_openat2},
                ENOSYS);  // A filter cannot read their flags. Callers fall back on the others.
#ifdef __x86_64__
  filter.answer_if(SYS_open, 1, BPF_JSET, kWrites, 0);
  filter.answer({SYS_creat, SYS_mkdir, SYS_mknod, SYS_rmdir, SYS_unlink, SYS_rename, SYS_link, SYS_symlink, SYS_chmod,
                 SYS_chown, SYS_lchown, SYS_utimes},
                0);
  filter.answer({SYS_fork, SYS_vfork}, EPERM);
#endif
  return filter.install();
}

}  // namespace

Offsets note_offsets() {
  Offsets offsets;
  for (const int descriptor : open_descriptors()) offsets[descriptor] = ::lseek(descriptor, 0, SEEK_CUR);
  return offsets;
}

Isolation::Isolation(const Offsets& offsets, const void* kept) {
  drop_signal_handlers();
  const rlimit no_core{};
  ::setrlimit(RLIMIT_CORE, &no_core);
  for (int descriptor = 0; descriptor <= STDERR_FILENO; ++descriptor)
    replace_descriptor(descriptor, open_directly("/dev/null", O_RDWR));
  for (const int descriptor : open_descriptors()) {
    struct stat status{};
    if (descriptor <= STDERR_FILENO || ::fstat(descriptor, &status) != 0) continue;
    const int access = ::fcntl(descriptor, F_GETFL) & O_ACCMODE;
    const bool is_read = S_ISCHR(status.st_mode)
                             ? access == O_RDONLY && ::isatty(descriptor) == 0
                             : (S_ISREG(status.st_mode) || S_ISDIR(status.st_mode)) && access != O_WRONLY;
    const int own = is_read && offsets.contains(descriptor)
                        ? open_directly(fmt::format("/proc/self/fd/{}", descriptor), O_RDONLY)
                        : -1;
    replace_descriptor(descriptor, own >= 0 ? own : open_directly("/dev/null", O_RDWR));
    if (own >= 0)
      files_.push_back({descriptor, offsets.at(descriptor), access == O_RDWR && status.st_size <= kLargestCopyBytes});
  }
  unshare_memory(kept);
}

bool Isolation::seal() const {
  for (const auto& [descriptor, offset, was_writable] : files_) {
    if (was_writable) {
      const int copy = ::memfd_create("dryfit", 0);
      off_t start = 0;
      ::sendfile(copy, descriptor, &start, kLargestCopyBytes);
      replace_descriptor(descriptor, copy);
    }
    ::lseek(descriptor, offset, SEEK_SET);
  }
  return filter_calls();
}

}  // namespace dryfit::experiments
