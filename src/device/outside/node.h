#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "dryfit/recording.h"

// What a process has to do with the node's other processes. For the Python package.
namespace dryfit {

/// What a rank takes on a card that is not its own, its CUDA context there included.
struct Visit {
  std::int64_t device = 0;  ///< As in "cuda:0".
  std::int64_t bytes = 0;
  std::int64_t most_bytes = 0;
  SourceLine source;  ///< The line that took the most, or else the first that came there.
};

std::vector<Visit> visits();
/// The current card gets a context of this process's, as from any call that needs one.
void make_cuda_context();
/// Until a thread selects a card it is on cuda:0, as in a real job. Otherwise a rank begins on its own.
void begin_on_first_card();
/// The rank sees one card, as cuda:0, as where CUDA_VISIBLE_DEVICES names only that.
void see_only_own_card();
/// From now on this process shares its card with those that give the same file and the same name.
void share_card(const std::string& file, const std::string& name);
void leave_card();

}  // namespace dryfit
