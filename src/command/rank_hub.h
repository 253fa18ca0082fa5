#pragma once

#include <set>

#include "command/forks.h"

namespace dryfit::command {

/// Starts a job's other ranks as they are needed, and passes their messages on.
class RankHub {
 public:
  /// `programs` are those of a node's ranks. They print into the folder `outputs`, or else where the first does.
  RankHub(std::int64_t first_rank, Json programs, fs::path outputs, bool shows_output);

  /// For the requests of ranks and of their fork server.
  void handle(Request request, const Message& message, const Reply& reply);
  /// Only the first word on a rank's end is kept, since its fork server knows less than the rank itself.
  void end(std::int64_t rank, const std::string& how);
  /// Their fork server has gone.
  void end_all_but_the_first();

  [[nodiscard]] std::int64_t first_rank() const { return first_rank_; }
  /// Whether it ended because another rank had.
  [[nodiscard]] bool was_left_alone(std::int64_t rank) const { return left_alone_.contains(rank); }

 private:
  struct Wait {
    std::int64_t peer = 0;
    std::string key;
    bool can_do_without = false;
    Reply reply;
  };

  bool want(const std::set<std::int64_t>& ranks);
  void start(std::int64_t number, std::int64_t rank, Json task);
  void answer_waits();
  void break_circle(std::int64_t rank);
  void show_failure(std::int64_t rank) const;
  [[nodiscard]] fs::path output_of(std::int64_t rank) const;

  std::int64_t first_rank_;
  Json programs_;
  fs::path outputs_;
  bool shows_output_;
  Forks forks_;
  std::set<std::int64_t> running_{first_rank_};  // Also those that are about to start, or have ended.
  std::map<std::int64_t, std::string> ends_;
  std::map<std::pair<std::int64_t, std::string>, std::string> posted_;
  std::multimap<std::int64_t, Wait> waits_;
  std::set<std::int64_t> looking_ahead_;
  std::set<std::int64_t> left_alone_;
};

}  // namespace dryfit::command
