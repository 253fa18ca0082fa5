#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "dryfit/gpu.h"

namespace dryfit {

/// What NCCL takes on one card. It connects a communicator for each way of talking only when that is first used.
class Communicators {
 public:
  enum class Use : std::uint8_t {
    ring,  ///< Gathers, scatters of sums, and broadcasts.
    all_reduce,
    every_peer,  ///< All-to-all, and gathering to one rank or scattering from it.
    one_peer
  };
  struct Group {
    std::string name;
    std::int64_t ranks = 1;
    std::int64_t nodes = 1;
  };

  /// The bytes that this use adds.
  std::int64_t connect(const Gpu& gpu, const Group& group, Use use);

 private:
  std::map<std::string, std::set<std::string>> connected_;  ///< By group.
};

/// Of one card. 0 for one that is linked by PCIe, or by a bridge to one neighbour.
int nvlink_count(const Gpu& gpu);

}  // namespace dryfit
