#include "core/timing/joined_clock.h"

#include <algorithm>
#include <map>
#include <utility>

namespace dryfit {
namespace {

/// What the ranks have done on one channel.
struct SharedChannel {
  struct Meeting {
    std::size_t arrived = 0;
    double latest_seconds = 0;
  };

  /// For each rank that others wait for here, the number of its last meeting. One that has stopped is not waited for.
  std::vector<std::int64_t> last_numbers;
  std::map<std::int64_t, Meeting> meetings;

  [[nodiscard]] bool is_complete(std::int64_t number) {
    const auto comes = [&](std::int64_t last) { return last >= number; };
    return std::cmp_greater_equal(meetings[number].arrived, std::ranges::count_if(last_numbers, comes));
  }
};

class RankPlayer {
 public:
  RankPlayer(const Recording& recording, Clock::Pace pace, std::map<std::string, SharedChannel>& channels)
      : recording_(recording), clock_(recording, {}, pace) {
    std::vector<std::int64_t> last_numbers(recording.channels.size());
    for (const Event& event : recording.events) {
      if (event.kind == EventKind::meet)
        last_numbers[event.subject] = std::max(last_numbers[event.subject], event.value);
    }
    for (std::size_t index = 0; index < last_numbers.size(); ++index) {
      channels_.push_back(&channels[recording.channels[index].name]);
      if (recording.channels[index].kind != Channel::Kind::receive)
        channels_.back()->last_numbers.push_back(last_numbers[index]);
    }
  }

  [[nodiscard]] bool is_done() const { return next_ == recording_.events.size(); }
  [[nodiscard]] bool waits_in_collective() const {
    return !is_done() && recording_.channels[recording_.events[next_].subject].kind == Channel::Kind::collective;
  }

  /// Plays until it must wait for another rank. Returns whether it got anywhere.
  bool play() {
    const std::pair before(next_, has_arrived_);
    for (; !is_done(); ++next_) {
      note_step_ends();
      const Event& event = recording_.events[next_];
      if (event.kind == EventKind::meet && !meet(event)) break;
      clock_.advance(event);
    }
    note_step_ends();
    times.end_seconds = clock_.seconds();
    return before != std::pair(next_, has_arrived_);
  }

  void stop_waiting() { has_patience_ = false; }

  RankTimes times;

 private:
  void note_step_ends() {
    const std::vector<Step>& steps = recording_.steps;
    while (times.step_ends.size() < steps.size() && steps[times.step_ends.size()].end <= next_)
      times.step_ends.push_back(clock_.seconds());
  }

  bool meet(const Event& event) {
    const Channel::Kind kind = recording_.channels[event.subject].kind;
    SharedChannel& channel = *channels_[event.subject];
    double seconds = 0;
    const bool is_alone = kind == Channel::Kind::collective && channel.last_numbers.size() == 1;
    if (!is_alone) {
      SharedChannel::Meeting& meeting = channel.meetings[event.value];
      if (!std::exchange(has_arrived_, true) && kind != Channel::Kind::receive) {
        ++meeting.arrived;
        meeting.latest_seconds = std::max(meeting.latest_seconds, clock_.ready_seconds(event.stream));
      }
      if (has_patience_ && !channel.is_complete(event.value)) return false;
      seconds = meeting.latest_seconds;
    }
    clock_.hold(event.stream, seconds);
    times.meetings.push_back(seconds);
    has_arrived_ = false;
    has_patience_ = true;
    return true;
  }

  const Recording& recording_;
  Clock clock_;
  std::vector<SharedChannel*> channels_;
  std::size_t next_ = 0;
  bool has_arrived_ = false;
  bool has_patience_ = true;
};

}  // namespace

std::vector<const Recording*> members_of(const Recording& recording) {
  std::vector<const Recording*> members = {&recording};
  for (const Recording& other : recording.others) members.push_back(&other);
  std::ranges::stable_sort(members, {}, [](const Recording* each) { return std::pair(each->job.rank, each->device); });
  return members;
}

std::vector<RankTimes> join_ranks(const std::vector<const Recording*>& ranks, Clock::Pace pace) {
  std::map<std::string, SharedChannel> channels;
  std::vector<RankPlayer> players;
  players.reserve(ranks.size());
  for (const Recording* rank : ranks) players.emplace_back(*rank, pace, channels);
  while (!std::ranges::all_of(players, &RankPlayer::is_done)) {
    bool has_moved = false;
    for (RankPlayer& player : players) has_moved |= player.play();
    if (has_moved) continue;
    // A real host goes on past an asynchronous collective, perhaps to the send that the others are waiting for.
    auto stuck = std::ranges::find_if(players, &RankPlayer::waits_in_collective);
    if (stuck == players.end()) stuck = std::ranges::find_if_not(players, &RankPlayer::is_done);
    stuck->stop_waiting();
  }
  std::vector<RankTimes> times;
  times.reserve(players.size());
  for (RankPlayer& player : players) times.push_back(std::move(player.times));
  return times;
}

std::optional<std::size_t> common_step(const std::vector<const Recording*>& ranks) {
  std::optional<std::size_t> step;
  for (const Recording* rank : ranks) {
    if (rank->steps.empty()) continue;
    // The first rank is the one that reads the data, so it knows best which step is an ordinary one.
    if (!step) step = std::ranges::find(rank->steps, rank->steady_step()) - rank->steps.begin();
    step = std::min(*step, rank->steps.size() - 1);
  }
  return step;
}

Clock::Span span_of_step(const std::vector<RankTimes>& times, std::optional<std::size_t> step) {
  Clock::Span span;
  for (const RankTimes& rank : times) {
    if (!step) {
      span.end_seconds = std::max(span.end_seconds, rank.end_seconds);
    } else if (*step < rank.step_ends.size()) {
      span.end_seconds = std::max(span.end_seconds, rank.step_ends[*step]);
      if (*step > 0) span.start_seconds = std::max(span.start_seconds, rank.step_ends[*step - 1]);
    }
  }
  return span;
}

}  // namespace dryfit
