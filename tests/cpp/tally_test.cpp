#include "measure/profile/tally.h"

#include <gtest/gtest.h>

namespace dryfit::profiling {
namespace {

TEST(Tally, AKernelThatStartsBeforeItsLaunchStillCounts) {
  using enum TraceEvent::Kind;
  Tally tally;
  tally.add({{.kind = kernel, .name = "gemm", .start_ns = 900, .end_ns = 5900, .correlation = 7},
             {.kind = operation, .name = "aten::mm", .start_ns = 1000, .end_ns = 2000, .correlation = 7},
             {.kind = kernel, .name = "reduce", .start_ns = 6000, .end_ns = 7000, .correlation = 7},
             {.kind = kernel, .name = "of another cycle", .start_ns = 0, .end_ns = 800, .correlation = 3}});
  const std::vector<ProfiledOperation> entries = tally.entries(/*gpu_memory=*/true);
  ASSERT_EQ(entries.size(), 1);
  EXPECT_DOUBLE_EQ(entries[0].device_seconds, 6e-6);
  EXPECT_DOUBLE_EQ(entries[0].self_seconds, 1e-6);
}

}  // namespace
}  // namespace dryfit::profiling
