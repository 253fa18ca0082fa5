#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace dryfit {

/// This process's place in a real torchrun launch.
struct Launch {
  std::int64_t rank = 0;
  std::int64_t world_size = 1;
  std::int64_t local_rank = 0;

  /// No value outside a launch of several ranks. Otherwise this rank's GPU, if there is one, becomes the current one.
  static std::optional<Launch> join();

  /// Hands `text` to rank 0, through the launcher's store. There it returns every rank's, and elsewhere nothing.
  [[nodiscard]] std::vector<std::string> gather(const std::string& text) const;
};

}  // namespace dryfit
