#include "sandbox/processes.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <fstream>
#include <map>
#include <sstream>

#include "dryfit/error.h"

namespace dryfit::launch {
namespace {

constexpr int kEndSignal = SIGUSR1;

std::pair<Descriptor, Descriptor> make_pipe(int flags) {
  std::array<int, 2> ends{};
  checked(::pipe2(ends.data(), O_CLOEXEC | flags), "making a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

std::vector<pid_t> descendants_of(pid_t ancestor) {
  std::multimap<pid_t, pid_t> children;
  for (const fs::path& process : entries_of("/proc")) {
    const auto id = static_cast<pid_t>(std::strtol(process.filename().c_str(), nullptr, 10));
    std::string line;
    if (id == 0 || !std::getline(std::ifstream(process / "stat"), line, '\0')) continue;
    char state = 0;
    pid_t parent = 0;
    std::istringstream(line.substr(line.rfind(')') + 1)) >> state >> parent;  // They follow the name, in brackets.
    children.emplace(parent, id);
  }
  std::vector<pid_t> found{ancestor};
  for (std::size_t next = 0; next < found.size(); ++next) {
    while (const auto child = children.extract(found[next])) found.push_back(child.mapped());
  }
  return {found.begin() + 1, found.end()};
}

[[noreturn]] void become_program(const std::function<void()>& start, const sigset_t& mask, const Descriptor& errors) {
  // Python ignores these two, and other programs do not expect that.
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_DFL);
  ::sigprocmask(SIG_SETMASK, &mask, nullptr);
  try {
    start();
  } catch (const std::exception& error) {
    std::ignore = ::write(errors.number(), error.what(), std::string_view(error.what()).size());
  }
  ::_exit(1);
}

[[noreturn]] void keep(pid_t program, pid_t supervisor, const Descriptor& statuses) {
  sigset_t awaited;
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGCHLD);
  sigaddset(&awaited, kEndSignal);
  for (bool ends = false;;) {
    int status = 0;
    const pid_t ended = ::waitpid(-1, &status, WNOHANG);
    if (ended == program) std::ignore = ::write(statuses.number(), &status, sizeof status);
    if (ended < 0) ::_exit(0);
    if (ended > 0) continue;
    ends |= ::getppid() != supervisor;
    for (const pid_t member : ends ? descendants_of(::getpid()) : std::vector<pid_t>()) ::kill(member, SIGKILL);
    constexpr timespec kPatience{.tv_nsec = 100'000'000};
    siginfo_t sender{};
    ends |= ::sigtimedwait(&awaited, &sender, &kPatience) == kEndSignal && sender.si_pid == supervisor;
  }
}

}  // namespace

ProcessTree::ProcessTree(const std::function<void()>& start) {
  auto [errors, error_writer] = make_pipe(0);
  auto [statuses, status_writer] = make_pipe(O_NONBLOCK);
  const pid_t supervisor = ::getpid();
  sigset_t all;
  sigset_t mask;
  sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &mask);
  keeper_ = ::fork();
  if (keeper_ == 0) {
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
    std::signal(SIGCHLD, SIG_DFL);
    const pid_t program = ::fork();
    if (program == 0) become_program(start, mask, error_writer);
    error_writer = Descriptor();
    keep(program, supervisor, status_writer);
  }
  ::pthread_sigmask(SIG_SETMASK, &mask, nullptr);
  checked(keeper_, "starting a process");
  status_pipe_ = std::move(statuses);
  error_writer = Descriptor();
  std::array<char, 1024> message{};
  if (TEMP_FAILURE_RETRY(::read(errors.number(), message.data(), message.size() - 1)) > 0) {
    end();
    throw Error(message.data());
  }
}

ProcessTree::~ProcessTree() { end(); }

void ProcessTree::end() {
  if (keeper_ <= 0) return;
  ::kill(keeper_, kEndSignal);
  TEMP_FAILURE_RETRY(::waitpid(keeper_, nullptr, 0));
  keeper_ = -1;
}

std::optional<int> ProcessTree::status() {
  int status = SIGKILL;  // If the pipe closes with nothing in it, the keeper was killed.
  if (!status_ && ::read(status_pipe_.number(), &status, sizeof status) >= 0) status_ = status;
  return status_;
}

std::vector<pid_t> ProcessTree::members() const { return keeper_ > 0 ? descendants_of(keeper_) : std::vector<pid_t>(); }

void ProcessTree::send(int signal) const {
  for (const pid_t member : members()) ::kill(member, signal);
}

std::set<ino_t> ProcessTree::files_being_written() const {
  std::set<ino_t> inodes;
  for (const pid_t member : members()) {
    const fs::path process = fmt::format("/proc/{}", member);
    for (const fs::path& link : entries_of(process / "fd")) {
      // The link's own permissions show how the file was opened.
      struct stat status{};
      const bool writes = ::lstat(link.c_str(), &status) == 0 && (status.st_mode & S_IWUSR) != 0;
      if (writes && ::stat(link.c_str(), &status) == 0 && S_ISREG(status.st_mode)) inodes.insert(status.st_ino);
    }
    std::ifstream mappings(process / "maps");
    for (std::string line; std::getline(mappings, line);) {
      if (line.find(" rw-s ") == std::string::npos) continue;
      std::string skipped;
      ino_t inode = 0;
      std::istringstream(line) >> skipped >> skipped >> skipped >> skipped >> inode;
      inodes.insert(inode);
    }
  }
  return inodes;
}

}  // namespace dryfit::launch
