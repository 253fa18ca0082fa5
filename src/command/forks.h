#pragma once

#include <deque>
#include <map>

#include "command/protocol.h"

namespace dryfit::command {

/// The tasks of one fork server: a process that has imported a program's libraries, and forks to run it.
/// dryfit/_agent/fork_server.py says what a task may hold.
class Forks {
 public:
  void start(std::int64_t number, Json task) {
    task["number"] = number;
    waiting_.push_back(std::move(task));
    statuses_[number];
    hand_out();
  }
  void close() {
    is_closed_ = true;
    hand_out();
  }
  void on_next_task(Reply reply) {
    server_ = std::move(reply);
    hand_out();
  }
  void on_exited(std::int64_t number, int status) { statuses_[number] = status; }

  [[nodiscard]] bool is_waiting_for_a_task() const { return server_ != nullptr; }
  [[nodiscard]] std::optional<int> status_of(std::int64_t number) const { return statuses_.at(number); }
  [[nodiscard]] bool have_all_exited() const {
    return std::ranges::all_of(statuses_, [](const auto& each) { return each.second.has_value(); });
  }

 private:
  void hand_out() {
    if (!server_ || (waiting_.empty() && !is_closed_)) return;
    std::exchange(server_, nullptr)({{{"task", waiting_.empty() ? Json() : waiting_.front()}}});
    if (!waiting_.empty()) waiting_.pop_front();
  }

  std::deque<Json> waiting_;
  std::map<std::int64_t, std::optional<int>> statuses_;
  Reply server_;
  bool is_closed_ = false;
};

}  // namespace dryfit::command
