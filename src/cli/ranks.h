#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/output.h"
#include "dryfit/internal/launch.h"
#include "dryfit/internal/rank_summary.h"

namespace dryfit::cli {

/// Under torchrun, every rank saves a file of its own, and rank 0 prints one summary of all.
class Ranks {
 public:
  /// Under torchrun, turns --save into this rank's file, "NAME.rank3.json", whether or not it was given.
  Ranks(Output& output, const std::string& command);

  [[nodiscard]] const std::optional<Launch>& launch() const { return launch_; }
  /// Prints `report`, which is text or JSON as `output` asks. Under torchrun only rank 0 does, and adds the summary.
  void print_report(const std::string& report, const std::vector<RankFigures>& figures) const;

 private:
  const Output& output_;
  std::optional<Launch> launch_ = Launch::join();
};

}  // namespace dryfit::cli
