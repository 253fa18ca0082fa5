#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "dryfit/units.h"
#include "search/searches.h"
#include "search/size_search.h"

namespace dryfit {
namespace {

/// A sample takes 1 GiB, and the GPUs share 1,000 GiB of weights. A batch of 13 is refused.
class Arithmetic final : public Evaluator {
 public:
  std::string title() override { return "arithmetic"; }

 private:
  Trial run(const Options& options) override {
    if (options.batch == 13) throw UsageError("Not 13.\nA second line.");
    const std::int64_t bytes = (options.batch * kGiB) + (1000 * kGiB / options.job.world_size);
    const std::int64_t limit = parse_memory(options.memory).value();
    return {.estimate = {.fits = bytes <= limit,
                         .memory = {.peak_allocated_bytes = bytes, .needed_bytes = bytes, .limit_bytes = limit}}};
  }
};

TEST(Evaluator, RunsTheSameOptionsOnce) {
  Arithmetic evaluator;
  const Options options{.memory = "1GiB", .accumulate = 8};
  const Trial& trial = evaluator.evaluate(options, 2);
  EXPECT_EQ(std::pair(trial.micro_batches, trial.options.accumulate), std::pair(2L, 8L));
  EXPECT_EQ(evaluator.attempt(options, 2), &trial);
  EXPECT_NE(evaluator.attempt(options, 4), &trial);
  for (int again = 0; again < 2; ++again) EXPECT_EQ(evaluator.attempt({.batch = 13}), nullptr);
  EXPECT_EQ(evaluator.refusal(), "Not 13.");
  EXPECT_EQ(evaluator.runs(), 3);
  EXPECT_THROW(evaluator.evaluate({.batch = 13}), UsageError);
}

TEST(Searches, FindWhatArithmeticGives) {
  EXPECT_EQ(fit(Arithmetic(), {.memory = "1100GiB"}, FitGoal::largest_batch).batch, 100);
  EXPECT_EQ(fit(Arithmetic(), {.memory = "1012GiB"}, FitGoal::largest_batch).obstacle, "The next size fails: Not 13.");
  for (std::int64_t room = 20; room < 1100; room += 37) {
    const Options options{.memory = std::to_string(room + 1) + "GiB"};
    EXPECT_EQ(fit(Arithmetic(), options, FitGoal::fewest_gpus).world_size, ceil_div(1000, room)) << room;
  }
}

TEST(SizeSearch, EndsOnABoundaryHoweverRaggedTheMemoryIs) {
  std::mt19937 random(6);  // NOLINT(bugprone-random-generator-seed): a test repeats.
  for (int round = 0; round < 200; ++round) {
    const auto slope = static_cast<double>(1 + (random() % (1U << (random() % 28))));
    const double curve = round % 3 == 0 ? slope / 100 : 0;
    const auto waste = [&](std::int64_t size) { return 1 + (static_cast<double>(size * 7919 % 101) / 1000); };
    const auto run = [&](std::int64_t size) {
      const auto length = static_cast<double>(size);
      const double tensors = std::min(1e8 + (slope * length) + (curve * length * length), 1e18);
      Trial trial;
      trial.estimate.memory = {.peak_allocated_bytes = std::llround(tensors),
                               .needed_bytes = std::llround(tensors * waste(size)),
                               .limit_bytes = 1'000'000'000};
      trial.estimate.fits = trial.estimate.memory.needed_bytes <= trial.limit_bytes();
      return trial;
    };
    std::deque<Trial> runs;
    const auto probe = [&](std::int64_t size) { return &runs.emplace_back(run(size)); };
    const std::int64_t found = SizeSearch(probe, 1, std::int64_t{1} << 40).finish();
    EXPECT_TRUE(run(found).fits() && !run(found + 1).fits()) << slope;
    EXPECT_LT(runs.size(), 64U) << slope;
  }
}

}  // namespace
}  // namespace dryfit
