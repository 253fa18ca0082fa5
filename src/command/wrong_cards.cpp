#include "command/wrong_cards.h"

#include <fmt/format.h>

#include <map>
#include <set>

#include "core/analysis/analysis.h"
#include "dryfit/units.h"

namespace dryfit::command {
namespace {

/// All that comes to one card.
struct Guests {
  std::map<std::int64_t, Json> visits;  ///< By rank.
  std::int64_t count = 0;               ///< With the ranks that were not tried.
  std::int64_t bytes = 0;
  std::int64_t most_bytes = 0;
};

void add_up(Guests& guests, std::int64_t untried) {
  for (const auto& [rank, visit] : guests.visits) {
    // The ranks that were not tried are like the last that was.
    const std::int64_t times = 1 + (rank == guests.visits.rbegin()->first ? untried : 0);
    guests.count += times;
    guests.bytes += times * visit.at("bytes").get<std::int64_t>();
    guests.most_bytes += times * visit.at("most_bytes").get<std::int64_t>();
  }
}

void charge(Recording& host, const Guests& guests) {
  const Json& visit = guests.visits.rbegin()->second;
  const auto source = static_cast<Index>(host.sources.size());
  host.sources.push_back({visit.at("file"), visit.at("line")});
  host.outside_memory.other_process_bytes += guests.bytes;
  host.gpu.context_bytes += guests.bytes;
  host.observations.push_back(
      {"wrong-card",
       fmt::format("{} other {} cuda:{} here, with a CUDA context each. Call torch.cuda.set_device(local_rank) before "
                   "anything else, name no other card, and give torch.load map_location=\"cpu\".",
                   guests.count, guests.count == 1 ? "rank uses" : "ranks use", visit.at("device").get<int>()),
       visit.at("line") == 0 ? kNone : source});
  const std::int64_t passing = guests.most_bytes - guests.bytes;
  if (passing > 0 && host.memory_limit_bytes &&
      find_peaks(host).peak_reserved_bytes + host.gpu.context_bytes + passing > *host.memory_limit_bytes) {
    host.assumptions.push_back(
        {fmt::format("For a while, other ranks put {} more on this card.", format_bytes(passing)), source, true});
  }
}

}  // namespace

void charge_visits(const Json& tried, const std::vector<Recording*>& ranks) {
  const Job& job = ranks.at(0)->job;
  std::set<std::int64_t> tried_ranks;
  std::map<std::int64_t, Guests> by_owner;
  for (const Json& each : tried) {
    const auto rank = each.at("rank").get<std::int64_t>();
    tried_ranks.insert(rank);
    for (const Json& visit : each.at("visits")) {
      Json& known = by_owner[rank - (rank % job.gpus_per_node) + visit.at("device").get<int>()].visits[rank];
      if (known.is_null() || known.at("bytes") < visit.at("bytes")) known = visit;
    }
  }
  std::map<Recording*, const Guests*> worst;
  for (auto& [owner, guests] : by_owner) {
    const auto others = std::ranges::count_if(tried_ranks, [&, own = owner](std::int64_t rank) {
      return rank != own && rank / job.gpus_per_node == own / job.gpus_per_node;
    });
    // A single rank that comes to another card than the first may only be going to its neighbour's.
    const bool all_come =
        std::ssize(guests.visits) == others && (others > 1 || owner % job.gpus_per_node == 0 || by_owner.size() == 1);
    add_up(guests, all_come ? job.local_world_size() - 1 - others : 0);
    const auto ran = std::ranges::find(ranks, owner, [](const Recording* each) { return each->job.rank; });
    const Guests*& most = worst[ran == ranks.end() ? ranks[0] : *ran];
    if (most == nullptr || guests.bytes > most->bytes) most = &guests;
  }
  for (const auto& [host, guests] : worst) charge(*host, *guests);
}

}  // namespace dryfit::command
