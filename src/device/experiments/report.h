#pragma once

#include "device/experiments/other_values.h"

// What the Recording says of a made-up read.
namespace dryfit::experiments {

struct Subject {
  Subject(const Read& read, Index line);

  Index source;
  bool is_from_other_ranks;
  bool is_like_a_size;  ///< A whole number without an upper bound, or counts that real data could share out otherwise.
};

void report(const Subject& subject, const Answer& answer);

/// For a process that cannot be forked, such as the user's own.
void report_without_experiment(const Subject& subject);

}  // namespace dryfit::experiments
