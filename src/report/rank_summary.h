#pragma once

#include <cstdint>
#include <string>
#include <vector>

// What the ranks of a real job measured, in one report.
namespace dryfit {

/// One thing that a rank measured.
struct RankFigures {
  std::string name;
  double seconds = 0;
  std::int64_t peak_bytes = 0;
};

/// A rank's figures as the message that it sends to the first.
std::string pack(const std::vector<RankFigures>& figures);

/// For each thing measured, the slowest rank and the one with the largest peak. `messages` has one for each rank.
std::string ranks_text(const std::vector<std::string>& messages);
/// `report`, which is a JSON object, with the same under "ranks".
std::string with_ranks_json(const std::string& report, const std::vector<std::string>& messages);

}  // namespace dryfit
