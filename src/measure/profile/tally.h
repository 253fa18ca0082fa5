#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "dryfit/profile.h"
#include "measure/profile/trace_event.h"

namespace dryfit::profiling {

/// The names of the ranges that mark a step, as torch's tools expect it, and a phase.
inline constexpr std::string_view kStepMark = "ProfilerStep#";
inline constexpr std::string_view kPhaseMark = "phase: ";

/// Adds up the profiler's events, cycle by cycle. Calls are counted as torch.profiler counts them.
class Tally {
 public:
  void add(std::vector<TraceEvent> events);
  [[nodiscard]] bool has_kernels() const;
  /// The entries count the GPU's bytes if `gpu_memory` is set, and else the host's.
  [[nodiscard]] std::vector<ProfiledOperation> entries(bool gpu_memory) const;

 private:
  struct Entry {
    ProfiledOperation operation;  ///< With the host's bytes.
    std::int64_t gpu_allocated_bytes = 0;
    std::int64_t gpu_freed_bytes = 0;
  };

  std::map<std::array<std::string, 5>, Entry> entries_;
};

}  // namespace dryfit::profiling
