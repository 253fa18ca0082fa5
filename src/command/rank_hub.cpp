#include "command/rank_hub.h"

#include <fmt/format.h>

#include <fstream>

#include "dryfit/job.h"

namespace dryfit::command {

namespace {

constexpr std::int64_t kProbe = -1;

}  // namespace

RankHub::RankHub(std::int64_t first_rank, Json programs, fs::path outputs, bool shows_output)
    : first_rank_(first_rank),
      programs_(std::move(programs)),
      outputs_(std::move(outputs)),
      shows_output_(shows_output) {}

void RankHub::handle(Request request, const Message& message, const Reply& reply) {
  const Json& fields = message.fields;
  const auto rank = fields.value("rank", std::int64_t{0});
  Json answer = Json::object();
  switch (request) {
    case Request::next_task:
      forks_.on_next_task(reply);
      return;
    case Request::exited:
      forks_.on_exited(fields.at("task"), fields.at("status"));
      if (fields.at("status") != 0) show_failure(fields.at("task"));
      end(fields.at("task"), fields.at("status") == 0 ? "finished" : "killed");
      break;
    case Request::want:
      answer["allowed"] = want(fields.at("ranks"));
      break;
    case Request::probe:
      start(kProbe, fields.at("peer"), {{"output", output_of(kProbe)}, {"probe_seconds", fields.at("seconds")}});
      break;
    case Request::running:
      answer["ranks"] = running_;
      break;
    case Request::post:
      posted_.try_emplace({rank, fields.at("key")}, message.payload);
      answer_waits();
      break;
    case Request::fetch:
      waits_.emplace(rank, Wait{fields.at("peer"), fields.at("key"), fields.at("can_do_without"), reply});
      answer_waits();
      break_circle(rank);
      return;
    case Request::leave_with:
      answer["end"] = ends_.at(fields.at("peer"));
      if (answer["end"] != "finished") left_alone_.insert(rank);
      break;
    case Request::enough:
      // Ranks that keep step stop together, so each looks ahead for as long as any wants to.
      fields.at("has") == true ? void(looking_ahead_.erase(rank)) : void(looking_ahead_.insert(rank));
      answer["all"] = looking_ahead_.empty();
      break;
    default:
      end(rank, fields.at("end"));
  }
  reply({answer});
}

void RankHub::end(std::int64_t rank, const std::string& how) {
  ends_.try_emplace(rank, how);
  looking_ahead_.erase(rank);
  waits_.erase(rank);
  answer_waits();
  // Only a rank that is still running can ask for another.
  if (ends_.contains(first_rank_) && forks_.have_all_exited()) forks_.close();
}

void RankHub::end_all_but_the_first() {
  for (const std::int64_t rank : running_) {
    if (rank != first_rank_) end(rank, "killed");
  }
  end(kProbe, "killed");
}

bool RankHub::want(const std::set<std::int64_t>& ranks) {
  std::vector<std::int64_t> more;
  std::ranges::set_difference(ranks, running_, std::back_inserter(more));
  if (running_.size() + more.size() > kMostRunningRanks) return false;
  for (const std::int64_t rank : more) {
    running_.insert(rank);
    start(rank, rank, {{"output", shows_output_ ? Json() : Json(output_of(rank))}});
  }
  return true;
}

void RankHub::start(std::int64_t number, std::int64_t rank, Json task) {
  task.update({{"rank", rank}, {"program", programs_.at(rank % programs_.size())}});
  forks_.start(number, std::move(task));
}

void RankHub::answer_waits() {
  std::erase_if(waits_, [&](const auto& each) {
    const Wait& wait = each.second;
    const auto posted = posted_.find({wait.peer, wait.key});
    const bool is_found = posted != posted_.end();
    // No rank knows of the probe, so it waits for none.
    if (!is_found && !ends_.contains(wait.peer) && each.first != kProbe) return false;
    const bool has_ended = !is_found && (each.first != kProbe || !wait.can_do_without);
    wait.reply({{{"found", is_found}, {"has_ended", has_ended}}, is_found ? posted->second : ""});
    return true;
  });
}

// A rank that waits cannot post. In a circle of them one must give up: one that can do without, and the lowest
// among equals, so that the order in which they came decides nothing.
void RankHub::break_circle(std::int64_t rank) {
  const auto order = [](const auto& wait) { return std::pair(!wait->second.can_do_without, wait->first); };
  auto gives_up = waits_.find(rank);
  auto wait = gives_up;
  for (std::size_t length = 0; wait != waits_.end() && length < waits_.size(); ++length) {
    if (order(wait) < order(gives_up)) gives_up = wait;
    if (wait->second.peer == rank) {
      gives_up->second.reply({{{"found", false}, {"has_ended", false}}});
      waits_.erase(gives_up);
      return;
    }
    wait = waits_.find(wait->second.peer);
  }
}

fs::path RankHub::output_of(std::int64_t rank) const { return outputs_ / fmt::format("rank-{}.txt", rank); }

void RankHub::show_failure(std::int64_t rank) const {
  constexpr std::size_t kLines = 40;
  if ((shows_output_ && rank != kProbe) || was_left_alone(rank)) return;
  std::deque<std::string> last;
  std::ifstream output(output_of(rank));
  for (std::string line; std::getline(output, line);) {
    last.push_back(line);
    if (last.size() > kLines) last.pop_front();
  }
  fmt::print(stderr, "dryfit: {} failed. Its output ends:\n",
             rank == kProbe ? "another rank" : fmt::format("rank {}", rank));
  for (const std::string& line : last) fmt::print(stderr, "{}\n", line);
}

}  // namespace dryfit::command
