// Watches a command until it ends. dryfit/_hooks/process.py is the other side of the files named here.

#include <sys/wait.h>

#include <array>
#include <chrono>
#include <csignal>
#include <fstream>
#include <thread>

#include "base/json.h"
#include "command/command.h"
#include "command/running.h"
#include "command/start.h"
#include "sandbox/delivery.h"

namespace dryfit::launch {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kPollInterval = 4ms;
constexpr auto kLookInterval = 250ms;
// A command may end while the work that it put in the background is still importing torch.
constexpr auto kPatienceForWork = 30s;
constexpr int kShellSignalBase = 128;

volatile std::sig_atomic_t caught_signal = 0;
volatile std::sig_atomic_t came_from_terminal = 0;

}  // namespace

/// While it lives, the signals that ask this process to end are only noted.
class SignalCatcher {
 public:
  SignalCatcher() {
    caught_signal = 0;
    struct sigaction action{};
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    action.sa_sigaction = [](int signal, siginfo_t* sender, void* /*context*/) {
      came_from_terminal = static_cast<int>(signal == SIGINT && sender->si_code == SI_KERNEL);
      caught_signal = signal;
    };
    for (auto& [signal, previous] : previous_) {
      ::sigaction(signal, nullptr, &previous);
      if (previous.sa_handler != SIG_IGN) ::sigaction(signal, &action, nullptr);
    }
  }
  SignalCatcher(const SignalCatcher&) = delete;
  SignalCatcher& operator=(const SignalCatcher&) = delete;
  ~SignalCatcher() {
    for (const auto& [signal, previous] : previous_) ::sigaction(signal, &previous, nullptr);
  }

 private:
  std::array<std::pair<int, struct sigaction>, 3> previous_{{{SIGINT, {}}, {SIGTERM, {}}, {SIGHUP, {}}}};
};

class Supervisor {
 public:
  Supervisor(const Scratch& scratch, Started started)
      : scratch_(scratch), form_(started.form), processes_(std::move(started.processes)) {}

  /// Returns the status from waitpid.
  int wait() {
    wait_until([&] { return caught_signal != 0 || processes_->status(); });
    const auto ended = Clock::now();
    wait_until([&] { return caught_signal != 0 || !has_work_left(Clock::now() - ended); });
    const int status = processes_->status().value_or(0);
    // A signal may already have closed files that are half written, so only the last look can be trusted.
    if (caught_signal != 0 || WIFSIGNALED(status) || WEXITSTATUS(status) > kShellSignalBase) stop_trusting(last_look_);
    if (!finished_) stop_trusting(look());
    if (caught_signal != 0) pass_on(caught_signal);
    if (!processes_->members().empty()) send_and_wait(SIGTERM, 2s);
    processes_->end();
    return status;
  }

  bool wait_for(const fs::path& file) {
    wait_until([&] { return caught_signal != 0 || processes_->status() || fs::exists(file); });
    return caught_signal == 0 && fs::exists(file);
  }

  [[nodiscard]] Changes changes() const { return find_changes(scratch_, form_); }

  [[nodiscard]] FileOutcome deliver_files(Files files) const {
    return deliver(find_changes(scratch_, form_), files == Files::safe ? finished_.value_or(Finished()) : Finished(),
                   scratch_);
  }

 private:
  template <typename Condition>
  void wait_until(const Condition& is_over) {
    while (!is_over()) {
      if (!finished_ && fs::exists(scratch_.exchange() / "made-up")) stop_trusting(look());
      if (!finished_ && Clock::now() > next_look_) {
        Moment moment = look();
        if (caught_signal == 0 && !processes_->status()) last_look_ = std::move(moment);
        next_look_ = Clock::now() + kLookInterval;
      }
      std::this_thread::sleep_for(kPollInterval);
    }
  }

  [[nodiscard]] Moment look() const { return {file_system_time(scratch_), processes_->files_being_written()}; }

  void stop_trusting(const Moment& moment) {
    if (finished_) return;
    finished_ = finished_at(moment, find_changes(scratch_, form_));
    std::ofstream(scratch_.exchange() / "made-up-noted").close();
  }

  /// Whether the processes that the command left behind are worth waiting for. A server, say, is not.
  [[nodiscard]] bool has_work_left(Clock::duration waited) const {
    const std::vector<pid_t> members = processes_->members();
    bool has_worked = false;
    for (const fs::path& file : entries_of(scratch_.exchange())) {
      if (file.extension() != ".working") continue;
      has_worked = true;
      if (std::ranges::count(members, std::strtol(file.filename().c_str(), nullptr, 10)) > 0) return true;
    }
    return !members.empty() && !has_worked && waited < kPatienceForWork;
  }

  void send_and_wait(int signal, Clock::duration patience) {
    processes_->send(signal);
    const auto deadline = Clock::now() + patience;
    wait_until([&] { return Clock::now() > deadline || processes_->members().empty(); });
  }

  void pass_on(int signal) {
    send_and_wait(0, 250ms);  // It may have gone to all of them already.
    send_and_wait(came_from_terminal != 0 ? 0 : signal, 3s);
    send_and_wait(SIGRTMAX, 30s);  // Python processes leave their results at this one, whatever the script handles.
  }

  const Scratch& scratch_;
  Form form_;
  std::unique_ptr<ProcessTree> processes_;
  std::optional<Finished> finished_;
  Moment last_look_;
  Clock::time_point next_look_ = Clock::now() + kLookInterval;
};

std::vector<Assumption> read_notes(const fs::path& file) {
  std::vector<Assumption> notes;
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    const Json fields = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!fields.is_object()) continue;
    const Assumption note{.text = fields.value("text", ""), .warns = fields.value("warns", false)};
    if (std::ranges::find(notes, note) == notes.end()) notes.push_back(note);
  }
  return notes;
}

struct Running::State {
  State(const std::vector<std::string>& program, const Command& command)
      : supervisor(scratch, start(program, command, scratch)) {}

  Scratch scratch;
  SignalCatcher signals;
  Supervisor supervisor;
};

Running::Running(const Command& command) : state_(std::make_unique<State>(program_of(command), command)) {}
Running::~Running() = default;

fs::path Running::folder() const { return state_->scratch.exchange(); }
bool Running::wait_for(const fs::path& file) { return state_->supervisor.wait_for(file); }
Changes Running::changes() const { return state_->supervisor.changes(); }
std::vector<Assumption> Running::notes() const { return read_notes(folder() / "notes"); }

Outcome Running::finish(Files files) {
  const int status = state_->supervisor.wait();
  const int signal = caught_signal != 0 ? caught_signal : WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  return {.status = signal != 0 ? kShellSignalBase + signal : WEXITSTATUS(status),
          .interrupted = caught_signal != 0,
          .files = state_->supervisor.deliver_files(files),
          .notes = notes()};
}

Outcome execute(const Command& command) {
  Running running(command);
  Outcome outcome = running.finish(command.files);
  if (command.read_results) command.read_results(running.folder());
  return outcome;
}

}  // namespace dryfit::launch
