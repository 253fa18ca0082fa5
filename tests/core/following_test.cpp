#include <gtest/gtest.h>

#include "steps/loops.h"
#include "steps/pacer.h"
#include "steps/repeats.h"
#include "steps/run_log.h"
#include "steps/trend.h"

namespace dryfit::steps {
namespace {

/// Follows a call for so many steps, and returns those in which it ran.
std::vector<int> steps_that_run(int count, const std::function<std::uint64_t(int)>& digest_at) {
  Repeats repeats(true);
  std::vector<int> ran;
  for (int step = 0; step < count; ++step) {
    const CallKey key{.caller = {1, 1, true}, .sizes = {8}, .numbers = {step}};
    if (repeats.choose(key, 0).action != Action::skip) {
      const auto learned = std::make_shared<Learned>();
      learned->digest = digest_at(step);
      repeats.learn(key, learned);
      ran.push_back(step);
    }
    repeats.end_step(false);
  }
  return ran;
}

TEST(Repeats, ACallRunsAtWideningIntervalsThoughANumberInItCounts) {
  const std::vector<int> ran = steps_that_run(100'000, [](int /*step*/) { return 1; });
  EXPECT_LT(ran.size(), 64);
  for (std::size_t index = 1; index < ran.size(); ++index) EXPECT_LE(ran[index], (ran[index - 1] * 5 / 4) + 5);
}

TEST(Repeats, ACallThatNeverRepeatsIsNeverSkipped) {
  EXPECT_EQ(steps_that_run(500, [](int step) { return step; }).size(), 500);
}

TEST(SizeRules, GiveProductsAndOffsetsButNoGuess) {
  std::vector<SizeRules::Example> products;
  std::vector<SizeRules::Example> halves;
  for (std::int64_t rows = 2; rows < 12; ++rows) {
    const std::int64_t length = 2 + (rows * rows % 7);
    products.push_back({{rows, length}, {rows * length, length - 1, 64}});
    halves.push_back({{2 * rows}, {rows}});
  }
  EXPECT_EQ(SizeRules(products).apply({6, 8}), Sizes({48, 7, 64}));
  EXPECT_FALSE(SizeRules(halves).apply({30}));
}

TEST(Loops, ARangeHopsThroughEveryRoundNumberAndItsEnd) {
  constexpr std::int64_t kLength = 200'003;
  std::vector<bool> has_run(kLength);
  for (std::int64_t next = 0; next < kLength;) {
    for (int round = 0; round < 8 && next < kLength; ++round) has_run[next++] = true;
    next += rounds_to_next_stop(0, kLength, kLength - next, 100);
  }
  for (std::int64_t number = 10'000; number < kLength; number += 10'000)
    EXPECT_TRUE(has_run[number - 1] && has_run[number]) << number;
  EXPECT_TRUE(has_run.back());
  EXPECT_LT(std::ranges::count(has_run, true), 400);
}

TEST(Pacer, FollowsARunThatEndsInTimeAndStudiesOneThatDoesNot) {
  const auto first_order = [](double all_steps) {
    Pacer pacer(100);
    for (std::int64_t step = 1; static_cast<double>(step) < all_steps; ++step) {
      const auto done = static_cast<double>(step);
      if (const auto order = pacer.next(done / 100, step, all_steps - done); order != Pacer::Order::go_on) return order;
    }
    return Pacer::Order::go_on;
  };
  EXPECT_EQ(first_order(8000), Pacer::Order::go_on);
  EXPECT_EQ(first_order(20'000), Pacer::Order::study);
}

TEST(Trend, AnEpochsNumberCountsButOneThatCyclesOrStallsDoesNot) {
  const auto counts = [](const std::function<int(int)>& value_at, bool is_unbroken = true) {
    Trend trend;
    for (int step = 1; step < 1000; ++step) trend.note(value_at(step), step, is_unbroken);
    return trend.counts(1000);
  };
  EXPECT_TRUE(counts([](int step) { return step / 500; }));
  EXPECT_TRUE(counts([](int step) { return -step; }));
  EXPECT_FALSE(counts([](int step) { return step % 100; }));
  EXPECT_TRUE(counts([](int step) { return step % 100; }, /*is_unbroken=*/false));
  EXPECT_FALSE(counts([](int step) { return std::min(step, 10); }));
}

TEST(RunLog, StaysSmallAndKeepsThePeak) {
  RunLog log;
  for (std::int64_t number = 1; number <= 100'000; ++number) {
    Step step;
    log.end_step(step, {static_cast<double>(number), number == 77'777 ? 9 : 1, 9}, false);
  }
  const Course course = log.finish({100'000, 1, 9});
  EXPECT_LE(course.points.size(), 1024);
  EXPECT_EQ(std::ranges::max(course.points, {}, &CoursePoint::allocated_bytes).allocated_bytes, 9);
  EXPECT_DOUBLE_EQ(course.step_seconds, 1);
}

}  // namespace
}  // namespace dryfit::steps
