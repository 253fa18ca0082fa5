#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/output.h"
#include "measure/launch.h"
#include "report/rank_summary.h"

namespace dryfit::cli {

/// Under torchrun, every rank saves a file of its own, and rank 0 prints one summary of all.
class Ranks {
 public:
  /// Under torchrun, gives each output file this rank's number, "NAME.rank3.json", and saves even without --save.
  Ranks(Output& output, const std::string& command);

  [[nodiscard]] const std::optional<Launch>& launch() const { return launch_; }
  /// As `Output::write`. Under torchrun only rank 0 prints, and it adds the summary to text and JSON.
  void print_report(const AnyResult& result, const std::string& text, const std::vector<RankFigures>& figures) const;

 private:
  const Output& output_;
  std::optional<Launch> launch_ = engine().join_launch();
};

}  // namespace dryfit::cli
