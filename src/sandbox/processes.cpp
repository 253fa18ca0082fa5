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
#include "sandbox/gate/contract.h"

namespace dryfit::sandbox {
namespace {

[[noreturn]] void become_program(const std::function<void()>& start, const sigset_t& mask, const Descriptor& errors) {
  // Python ignores these two, and other programs do not expect that.
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_DFL);
  ::sigprocmask(SIG_SETMASK, &mask, nullptr);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    start();
  } catch (const std::exception& error) {
    std::ignore = ::write(errors.number(), error.what(), std::string_view(error.what()).size());
  }
  ::_exit(1);
}

}  // namespace

std::optional<pid_t> parent_of(pid_t process) {
  std::string line;
  if (!std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), line, '\0')) return std::nullopt;
  char state = 0;
  pid_t parent = 0;
  std::istringstream(line.substr(line.rfind(')') + 1)) >> state >> parent;  // They follow the name, in brackets.
  return parent;
}

std::vector<pid_t> descendants_of(pid_t ancestor) {
  std::multimap<pid_t, pid_t> children;
  for (const fs::path& process : entries_of("/proc")) {
    const auto id = static_cast<pid_t>(std::strtol(process.filename().c_str(), nullptr, 10));
    if (const auto parent = id == 0 ? std::nullopt : parent_of(id)) children.emplace(*parent, id);
  }
  std::vector<pid_t> found{ancestor};
  for (std::size_t next = 0; next < found.size(); ++next) {
    while (const auto child = children.extract(found[next])) found.push_back(child.mapped());
  }
  return {found.begin() + 1, found.end()};
}

ProcessTree::ProcessTree(const std::function<void()>& start, std::vector<std::string> keeper,
                         const std::vector<int>& inherited) {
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
    for (const int descriptor : inherited) ::fcntl(descriptor, F_SETFD, 0);
    ::fcntl(status_writer.number(), F_SETFD, 0);
    keeper.insert(keeper.begin() + 1,
                  {std::to_string(program), std::to_string(status_writer.number()), std::to_string(supervisor)});
    ::execv(keeper[0].c_str(), pointers_to(keeper).data());
    const std::string message = fmt::format("Cannot start {}. Install dryfit again.", keeper[0]);
    std::ignore = ::write(error_writer.number(), message.data(), message.size());
    ::_exit(1);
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
  ::kill(keeper_, gate::kEndSignal);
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

}  // namespace dryfit::sandbox
