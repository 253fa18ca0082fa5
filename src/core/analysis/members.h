#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "dryfit/summary.h"

// A run with several ranks or cards has a Recording for each. One of them leads, and holds the rest as its `others`.
namespace dryfit {

/// Orders processes, ranks and cards: first by whether they ran out, and then by what they need.
using Neediness = std::tuple<bool, std::int64_t, std::int64_t>;
Neediness neediness_of(const Recording& recording);

/// Assumed until other ranks have run.
inline constexpr std::string_view kAllRanksAlike = "All ranks are alike.";

/// A card's Recording has its own memory events, and the work of all the cards, on which its time depends.
bool concerns_card(const Recording& recording, const Event& event, Index card);
void narrow_to_card(Recording& recording, Index card);

/// The place of the one that runs out of memory, or else has the least to spare.
std::size_t neediest(const std::vector<Recording>& members);
Recording led_by(std::size_t leader, std::vector<Recording> members);

/// Whether it calls `send` or `recv`.
bool exchanges_messages(const Recording& recording);

/// "rank 3" or "cuda:1".
std::string member_name(const Recording& recording);

/// The Estimate of one Recording, whatever its `others` hold.
Estimate summarize_alone(std::shared_ptr<const Recording> recording);

}  // namespace dryfit
