#include "device/experiments/judge.h"

#include <algorithm>
#include <optional>

namespace dryfit::experiments {
namespace {

// A number that is sent to other ranks as text takes a few bytes more when it has more digits.
constexpr std::int64_t kLeastGrowthBytes = 256;

Requests requests_at(const Trial& trial, std::uint64_t site) {
  const auto found = trial.requests.find(site);
  return found == trial.requests.end() ? Requests{} : found->second;
}

bool is_cut_short(const Trial& trial) { return trial.ending == Ending::cut || trial.ending == Ending::too_costly; }

class Judge {
 public:
  explicit Judge(const std::function<Trial(const Variant&)>& run) : run_(run), usual_(run({})) {}

  Answer answer(const Question& question) {
    if (usual_.ending == Ending::too_costly) return {.kind = Answer::Kind::too_costly};
    if (!usual_.has_read) return {};
    answer_ = {usual_.ending == Ending::cut ? Answer::Kind::untried : Answer::Kind::bounded, usual_.peak_bytes,
               usual_.peak_bytes, usual_.peak_bytes};
    for (const auto& [side, room] :
         {std::pair(Variant::Side::above, question.above), {Variant::Side::below, question.below}}) {
      for (int rung = 0; rung < room.rungs && answer_.kind < Answer::Kind::size_follows; ++rung) {
        if (weigh({side, rung}, room.is_open)) break;
      }
    }
    return answer_;
  }

 private:
  /// Returns whether the script got as far as with the usual value.
  bool weigh(const Variant& variant, bool is_open) {
    const Trial trial = run_(variant);
    const bool got_as_far =
        10 * trial.operations >= 9 * usual_.operations && (!is_cut_short(trial) || is_cut_short(usual_));
    if (got_as_far && trial.ending != Ending::ran_out && shrinks(trial)) {
      answer_.avoids_running_out = usual_.ending == Ending::ran_out;
      answer_.least_peak_bytes =
          answer_.avoids_running_out ? trial.peak_bytes : std::min(answer_.least_peak_bytes, trial.peak_bytes);
    }
    if (usual_.ending == Ending::ran_out) return got_as_far;
    answer_.largest_peak_bytes = std::max(answer_.largest_peak_bytes, trial.peak_bytes);
    if (trial.ending == Ending::ran_out) {
      answer_.kind = Answer::Kind::runs_out;
    } else if (never_stops_growing(trial) || (is_open && grows(usual_, trial) && grows_further(variant, trial))) {
      answer_.kind = Answer::Kind::size_follows;
    }
    return got_as_far;
  }

  // A branch, or a slice of a whole tensor, asks for the same however much further the value goes.
  bool grows_further(Variant variant, const Trial& trial) {
    variant.is_further = true;
    const Trial further = run_(variant);
    answer_.largest_peak_bytes = std::max(answer_.largest_peak_bytes, further.peak_bytes);
    if (further.ending == Ending::ran_out || further.ending == Ending::too_costly) return true;
    if (!grows(trial, further)) return never_stops_growing(further);
    if (!again_) again_ = run_({});
    return grows(trial, further);
  }

  // A size that differs between two trials of the usual value comes from chance, or from the clock.
  [[nodiscard]] bool is_steady(std::uint64_t site) const {
    return !again_ || requests_at(*again_, site) == requests_at(usual_, site);
  }

  [[nodiscard]] bool grows(const Trial& from, const Trial& to) const {
    return std::ranges::any_of(to.requests, [&](const auto& site) {
      const Requests before = requests_at(from, site.first);
      const Requests& after = site.second;
      // The total shows growth that a larger request on the same line would hide.
      const bool has_grown =
          after.largest_bytes > before.largest_bytes + kLeastGrowthBytes ||
          (after.count == before.count && after.total_bytes > before.total_bytes + (kLeastGrowthBytes * after.count));
      return has_grown && is_steady(site.first);
    });
  }

  [[nodiscard]] bool shrinks(const Trial& trial) const {
    if (usual_.ending == Ending::ran_out)
      return trial.ending == Ending::complete && trial.operations > usual_.operations;
    // Another branch also asks for less, but it is not the same work.
    return 10 * trial.operations <= 11 * usual_.operations && trial.steps == usual_.steps && grows(trial, usual_);
  }

  /// As in a loop whose length is the value, and which keeps something from each round.
  [[nodiscard]] bool never_stops_growing(const Trial& trial) const {
    constexpr std::int64_t kLeastBytes = 1 << 18;
    return trial.ending == Ending::work_limit && usual_.ending != Ending::work_limit &&
           trial.operations > 2 * usual_.operations && trial.peak_bytes > usual_.peak_bytes + kLeastBytes &&
           10 * trial.operations_at_peak > 9 * trial.operations;
  }

  const std::function<Trial(const Variant&)>& run_;
  Trial usual_;
  std::optional<Trial> again_;
  Answer answer_;
};

}  // namespace

Answer judge(const Question& question, const std::function<Trial(const Variant&)>& run) {
  return Judge(run).answer(question);
}

}  // namespace dryfit::experiments
