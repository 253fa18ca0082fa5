#include "dryfit/fit.h"

#include <gtest/gtest.h>

#include "dryfit/estimate.h"

namespace dryfit {
namespace {

TEST(Fit, TheLargestBatchOfACppModelFitsAndTheNextDoesNot) {
  Options options{.memory = "2GiB"};
  options.batch = fit("builtin:small-cnn", options).batch;
  EXPECT_TRUE(estimate("builtin:small-cnn", options).fits);
  ++options.batch;
  EXPECT_FALSE(estimate("builtin:small-cnn", options).fits);
}

TEST(Fit, APlansOptionsRepeatItsRun) {
  const Fit result = fit("builtin:transformer", {.batch = 16, .memory = "1200MiB"}, FitGoal::plans);
  ASSERT_GT(result.plans.size(), 1U);
  for (const Plan& plan : result.plans) {
    const Estimate again = estimate("builtin:transformer", plan.options);
    EXPECT_TRUE(again.fits);
    EXPECT_EQ(again.memory.peak_allocated_bytes, plan.estimate.memory.peak_allocated_bytes);
  }
}

}  // namespace
}  // namespace dryfit
