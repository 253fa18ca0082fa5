// The gate's program. See gate/contract.h.

#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <mutex>
#include <set>
#include <thread>

#include "sandbox/gate/calls.h"
#include "sandbox/gate/contract.h"
#include "sandbox/gate/settings.h"
#include "sandbox/gate/tls.h"
#include "sandbox/processes.h"

namespace dryfit::gate {
namespace {

Settings given;

/// Reaps the command's processes until none is left. Kills them when the supervisor asks, or is gone.
[[noreturn]] void keep(pid_t supervisor) {
  sigset_t awaited;
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGCHLD);
  sigaddset(&awaited, kEndSignal);
  for (bool ends = false;;) {
    int status = 0;
    const pid_t ended = ::waitpid(-1, &status, WNOHANG);
    if (ended == given.program) std::ignore = ::write(given.statuses, &status, sizeof status);
    if (ended < 0) {
      finish_listing();
      ::_exit(0);
    }
    if (ended > 0) continue;
    ends |= ::getppid() != supervisor;
    for (const pid_t member : ends ? sandbox::descendants_of(::getpid()) : std::vector<pid_t>())
      ::kill(member, SIGKILL);
    constexpr timespec kPatience{.tv_nsec = 100'000'000};
    siginfo_t sender{};
    ends |= ::sigtimedwait(&awaited, &sender, &kPatience) == kEndSignal && sender.si_pid == supervisor;
  }
}

}  // namespace

const Settings& settings() { return given; }

void keep_in(std::string_view kind, std::string_view target) {
  constexpr std::size_t kMostListed = 1000;
  constexpr std::size_t kLongestTarget = 500;
  static std::mutex lock;
  static std::set<std::string> listed;
  std::string line = std::string(kind) + " " + std::string(target.substr(0, kLongestTarget));
  std::ranges::replace(line, '\n', ' ');
  const std::scoped_lock held(lock);
  line += '\n';
  if (listed.size() < kMostListed && listed.insert(line).second)
    std::ignore = ::write(given.kept_in, line.data(), line.size());
}

}  // namespace dryfit::gate

int main(int count, char** words) {
  using namespace dryfit::gate;
  const std::vector<std::string> argument(words + 1, words + count);
  if (argument.size() != 10) return 2;
  given = {.program = std::stoi(argument[0]),
           .statuses = std::stoi(argument[1]),
           .hand_over = std::stoi(argument[3]),
           .kept_in = std::stoi(argument[4]),
           .network = argument[5],
           .is_real_run = argument[6] == "real",
           .scratch = argument[7],
           .folder = argument[8],
           .own_sockets = argument[9]};
  // Each connection takes four descriptors here, and only one in the command.
  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &descriptors);
  std::thread([] {
    if (given.network != "reads" || make_authority()) answer_calls();
    ::shutdown(given.hand_over, SHUT_RDWR);  // If the program is still waiting, it now fails.
  }).detach();
  keep(std::stoi(argument[2]));
}
