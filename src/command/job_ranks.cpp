#include "command/job_ranks.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "core/analysis/analysis.h"
#include "core/analysis/members.h"

namespace dryfit::command {
namespace {

/// Equal for ranks that no report could tell apart.
using Traits = std::tuple<std::int64_t, std::int64_t, double, double, bool, std::set<std::string>>;

std::set<std::string> doubts_of(const Recording& rank) {
  std::set<std::string> doubts;
  for (const Assumption& each : rank.assumptions) {
    if (each.warns) doubts.insert(each.text + rank.source_text(each.source));
  }
  const std::int64_t peak = find_peaks(rank).peak_allocated_bytes;
  for (const AssumedSize& each : rank.assumed_sizes) {
    if (each.most_times > 1 || each.largest_peak_bytes > peak) doubts.insert(each.text + rank.source_text(each.source));
  }
  return doubts;
}

Traits traits_of(const Recording& rank) {
  const MemorySummary memory = find_peaks(rank);
  const FlopSummary flops = count_flops(rank);
  return {memory.peak_allocated_bytes,
          memory.peak_reserved_bytes,
          flops.forward,
          flops.backward,
          rank.cut_short,
          doubts_of(rank)};
}

/// The places of ranks that send to one another, such as the stages of one pipeline. Any other rank is alone.
std::vector<std::vector<std::size_t>> chains_of(const std::vector<Recording>& ranks) {
  std::map<std::int64_t, std::size_t> unchained;
  for (std::size_t place = 0; place < ranks.size(); ++place) unchained[ranks[place].job.rank] = place;
  std::vector<std::vector<std::size_t>> chains;
  for (std::size_t first = 0; first < ranks.size(); ++first) {
    if (unchained.erase(ranks[first].job.rank) == 0) continue;
    std::vector<std::size_t>& chain = chains.emplace_back(1, first);
    for (std::size_t next = 0; next < chain.size(); ++next) {
      for (const Channel& channel : ranks[chain[next]].channels) {
        if (const auto peer = unchained.extract(channel.peer)) chain.push_back(peer.mapped());
      }
    }
    std::ranges::sort(chain, {}, [&](std::size_t place) { return ranks[place].job.rank; });
  }
  return chains;
}

// Equal stages of one pipeline each have their own place in time, so only whole chains are merged.
std::vector<Recording> one_of_each_kind(std::vector<Recording> ranks) {
  std::vector<Recording> kinds;
  std::map<std::vector<Traits>, std::size_t> first_places;
  for (const std::vector<std::size_t>& chain : chains_of(ranks)) {
    std::vector<Traits> traits;
    traits.reserve(chain.size());
    for (const std::size_t place : chain) traits.push_back(traits_of(ranks[place]));
    const auto [same, is_new] = first_places.try_emplace(std::move(traits), kinds.size());
    for (std::size_t link = 0; link < chain.size(); ++link) {
      if (is_new) {
        kinds.push_back(std::move(ranks[chain[link]]));
      } else {
        kinds[same->second + link].alike_ranks.push_back(ranks[chain[link]].job.rank);
      }
    }
  }
  return kinds;
}

// The first rank often differs from all others, since it logs and saves. Any further kind may not be the last.
Assumption about_the_rest(const std::vector<std::int64_t>& ran, const std::vector<Recording>& kinds) {
  const bool is_pipeline = std::ranges::any_of(kinds, exchanges_messages);
  const std::string which =
      ran.size() > 8 ? fmt::format("{} ranks", ran.size()) : fmt::format("Ranks {}", fmt::join(ran, ", "));
  if (is_pipeline)
    return {.text =
                which + " were run. Each of the others is like the one that has its stage, or its place in a ring."};
  if (kinds.size() <= 2) return {.text = which + " were run. Each of the others is like one of them."};
  return {.text = which + " were run, and they differ, so another may need more. --rank R runs any one.",
          .warns = true};
}

}  // namespace

Recording gather_ranks(std::vector<Recording> ranks, const Job& asked) {
  const Job job = ranks.at(0).job;
  const bool has_chosen = asked.ranks == Ranks::chosen || asked.rank != 0;
  const auto is_chosen = [&](const Recording& each) { return has_chosen && each.job.rank == asked.rank; };
  std::ranges::sort(ranks, {}, [&](const Recording& each) { return std::pair(!is_chosen(each), each.job.rank); });
  std::vector<std::int64_t> ran;
  ran.reserve(ranks.size());
  for (const Recording& rank : ranks) ran.push_back(rank.job.rank);
  std::ranges::sort(ran);
  std::vector<Recording> kinds = one_of_each_kind(std::move(ranks));
  const Assumption rest = about_the_rest(ran, kinds);
  for (Recording& kind : kinds) {
    std::erase_if(kind.assumptions, [](const Assumption& each) { return each.text == kAllRanksAlike; });
    if (std::ssize(ran) < job.world_size) kind.assumptions.push_back(rest);
  }
  std::size_t leader = neediest(kinds);
  const auto chosen = std::ranges::find_if(kinds, is_chosen);
  if (chosen != kinds.end() && (chosen->out_of_memory || !kinds[leader].out_of_memory)) leader = chosen - kinds.begin();
  return led_by(leader, std::move(kinds));
}

}  // namespace dryfit::command
