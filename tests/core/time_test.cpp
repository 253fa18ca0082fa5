#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "core/analysis/real_comparison.h"
#include "core/gpu/machine_gpu.h"
#include "dryfit/error.h"
#include "dryfit/step_time.h"
#include "dryfit/summary.h"

namespace dryfit {
namespace {

/// A Recording written by hand.
struct TimedScript {
  explicit TimedScript(std::string_view gpu = "a100-80gb") { recording.gpu = find_gpu(gpu); }

  TimedScript& run(const Work& work, Index stream = 0, int times = 1) {
    recording.signatures.push_back({.name = "kernel", .work = work});
    const auto subject = static_cast<Index>(recording.signatures.size() - 1);
    recording.events.insert(recording.events.end(), times, {EventKind::operation, Phase::forward, stream, subject});
    return *this;
  }
  TimedScript& add(EventKind kind, Index stream, std::int64_t value = 0) {
    recording.events.push_back({.kind = kind, .stream = stream, .value = value});
    return *this;
  }
  [[nodiscard]] StepTime step(const TimeParameters& parameters = {}) {
    recording.steps = {{0, recording.events.size()}};
    return predict_time(recording, parameters);
  }

  Recording recording;
};

Work streamed(double bytes) { return {.bytes_moved = bytes}; }

Work product_work(const MatrixShape& shape, const std::string& arithmetic) {
  const auto [batch, rows, columns, depth] = shape;
  return {.kind = KernelKind::matmul,
          .flops = 2 * static_cast<double>(batch * rows * columns * depth),
          .bytes_moved = 2 * static_cast<double>(batch * ((rows * depth) + (depth * columns) + (rows * columns))),
          .arithmetic = arithmetic,
          .matrix = shape,
          .checked = true};
}

double teraflops(std::string_view gpu, const Work& work) {
  const double seconds =
      TimedScript(gpu).run(work).step({{"host_library_seconds", 1e-9}, {"host_operation_seconds", 1e-9}}).step_seconds;
  return work.flops / seconds / 1e12;
}

// One gigabyte a millisecond on the default card, and ten microseconds an operation on the host.
const TimeParameters kRoundFigures = {{"bandwidth_share", 1 / 2.039},
                                      {"l2_usable_share", 1e-9},
                                      {"kernel_latency_seconds", 1e-12},
                                      {"host_operation_seconds", 9e-6},
                                      {"host_launch_seconds", 1e-6}};

TEST(StepTime, TheHostRunsBesideTheDevice) {
  const StepTime large = TimedScript().run(streamed(1e9), 0, 100).step(kRoundFigures);
  EXPECT_NEAR(large.step_seconds, 0.1, 1e-6);
  EXPECT_EQ(large.bound, "memory");
  const StepTime small = TimedScript().run(streamed(1e3), 0, 100).step(kRoundFigures);
  EXPECT_NEAR(small.step_seconds, 1e-3, 1e-6);
  EXPECT_EQ(small.bound, "launches");
}

TEST(StepTime, ALongKernelHidesLaunchesUntilTheQueueIsFullOrTheHostWaits) {
  const auto seconds = [](int launches, bool waits) {
    TimedScript script;
    script.run(streamed(1e11));
    if (waits) script.add(EventKind::synchronize, kNone);
    return script.run(streamed(1), 0, launches).step(kRoundFigures).step_seconds;
  };
  EXPECT_NEAR(seconds(1000, false), 0.1, 1e-4);
  EXPECT_NEAR(seconds(1000, true), 0.11, 1e-4);
  EXPECT_NEAR(seconds(5024, false), 0.14, 1e-4);
}

TEST(StepTime, StreamsOverlapUnlessOneWaits) {
  TimedScript apart;
  apart.run(streamed(4e9), 0).run(streamed(3e9), 1).add(EventKind::mark, 1, 1);
  EXPECT_NEAR(mark_seconds(apart.recording, kRoundFigures).at(0), 3e-3, 1e-4);
  TimedScript chained;
  chained.run(streamed(4e9), 0).add(EventKind::mark, 0, 1).add(EventKind::wait, 1, 1);
  chained.run(streamed(3e9), 1).add(EventKind::mark, 1, 2);
  EXPECT_NEAR(mark_seconds(chained.recording, kRoundFigures).at(1), 7e-3, 1e-4);
}

// This card is in no table that set the model for tensor cores. The rate is from github.com/mag-/gpu_benchmark.
TEST(StepTime, AProductOnACardThatWasNotFittedIsNearItsPublishedRate) {
  EXPECT_NEAR(teraflops("h100-80gb-pcie", product_work({1, 6912, 16384, 2048}, "bf16")) / 500, 1, 0.15);
}

// The FlashAttention-2 and -3 papers' rates are in no such table either: forward, 16k tokens, no mask.
// Their kernels are of other releases than the tables', so they only show a gross fault.
TEST(StepTime, FusedAttentionIsNearPublishedRates) {
  const std::vector<std::tuple<const char*, bool, std::int64_t, double>> published = {
      {"h100-80gb", false, 64, 324},
      {"h100-80gb", false, 128, 370},
      {"h100-80gb", true, 64, 413},
      {"h100-80gb", true, 128, 595},
      {"a100-80gb", false, 128, 0.73 * 312}};
  for (const auto& [gpu, by_cudnn, width, rate] : published) {
    Work work = product_work({16, 16384, 16384, width}, "bf16");
    work.kind = KernelKind::attention;
    work.by_cudnn = by_cudnn;
    work.flops *= 2;
    work.bytes_moved = 1e8;
    EXPECT_NEAR(teraflops(gpu, work) / rate, 1, 0.3) << gpu << " " << by_cudnn << " " << width;
  }
}

TEST(StepTime, ACardThrottlesOnlyUnderALongLoad) {
  const Work product = product_work({1, 4096, 4096, 4096}, "bf16");
  const auto last_product_after = [&](const Work& before, int times) {
    TimedScript script("l40s");
    script.run(before, 0, times).add(EventKind::mark, 0, 1).run(product).add(EventKind::mark, 0, 2);
    const std::vector<double> marks = mark_seconds(script.recording);
    return marks.at(1) - marks.at(0);
  };
  const double rested = last_product_after(streamed(1e9), 100);
  EXPECT_NEAR(last_product_after(product, 2) / rested, 1, 0.01);
  EXPECT_GT(last_product_after(product, 500) / rested, 1.1);
}

TEST(StepTime, OnlyTheKernelsBesideACollectiveAreSlowed) {
  TimeParameters parameters = kRoundFigures;
  parameters["beside_collective_share"] = 0.5;
  TimedScript script;
  script.run({.kind = KernelKind::collective, .link_bytes = 1e10, .ranks = 8}, 1).add(EventKind::mark, 1, 1);
  script.run(streamed(1e10)).add(EventKind::mark, 0, 2).add(EventKind::wait, 0, 1);
  script.run(streamed(1e10)).add(EventKind::mark, 0, 3);
  const std::vector<double> marks = mark_seconds(script.recording, parameters);
  EXPECT_NEAR(marks.at(1), 0.015, 1e-4);
  EXPECT_NEAR(marks.at(2) - marks.at(0), 0.01, 1e-4);
}

TEST(StepTime, OffloadingTakesTheLinksTimeAndTheHosts) {
  const TimeParameters parameters = {
      {"host_link_share", 1}, {"host_copy_bytes_per_second", 1e10}, {"host_memory_bytes_per_second", 1e11}};
  const auto seconds = [&](const Work& work) { return TimedScript().run(work).step(parameters).step_seconds; };
  EXPECT_NEAR(seconds({.kind = KernelKind::transfer, .bytes_moved = 31.5e9}), 1, 1e-3);
  EXPECT_NEAR(seconds({.kind = KernelKind::transfer, .bytes_moved = 1e10, .form = KernelForm::pageable}), 1, 1e-3);
  EXPECT_NEAR(seconds({.kind = KernelKind::host, .bytes_moved = 1e11, .launches = 0}), 1, 1e-3);
}

TEST(Calibration, FindsTheParametersOfTheCardThatWasTimed) {
  TimedScript script;
  const auto timed = [&](const Work& work, int times, std::int64_t mark) {
    script.add(EventKind::synchronize, kNone).add(EventKind::mark, 0, mark).run(work, 0, times);
    script.add(EventKind::mark, 0, mark + 1);
  };
  timed(streamed(1e9), 10, 1);
  timed(streamed(8), 100, 3);
  timed(product_work({1, 4096, 4096, 4096}, "bf16"), 3, 5);
  const TimeParameters truth = {{"bandwidth_share", 0.7}, {"host_operation_seconds", 6e-6}};
  const std::vector<double> marks = mark_seconds(script.recording, truth);
  const Calibration found = solve_calibration(
      script.recording, {{"streaming", {"bandwidth_share"}, marks[1] - marks[0]},
                         {"launching", {"attention_share", "host_operation_seconds"}, marks[3] - marks[2]},
                         {"faster than the data sheet", {"tensor_stall_share"}, 1e-6}});
  ASSERT_EQ(found.gpu.time_parameters.size(), truth.size());
  for (const auto& [name, value] : truth) EXPECT_NEAR(found.gpu.time_parameters.at(name) / value, 1, 0.01) << name;
  EXPECT_EQ(found.work.back().parameter, "");
  script.recording.gpu = found.gpu;
  EXPECT_NEAR(mark_seconds(script.recording).back() / marks.back(), 1, 0.01);
}

TEST(Check, OperationsAreMatchedByNameAndTheLargestDifferenceComesFirst) {
  TimedScript script;
  script.run(streamed(1e9)).run(streamed(2e9)).run(streamed(4e9));
  std::vector<Signature>& signatures = script.recording.signatures;
  std::tie(signatures[0].name, signatures[1].name, signatures[2].name) = std::tuple("convolution", "_softmax", "ours");
  script.recording.gpu.time_parameters = kRoundFigures;
  const RealRun real{
      .step_seconds = {1, 9, 2},
      .operation_seconds = {{"aten::cudnn_convolution", 1.1e-3}, {"aten::_softmax", 5e-3}, {"theirs", 1}}};
  const RealComparison found = compare_with_real_run(summarize(std::make_shared<Recording>(script.recording)), real);
  EXPECT_EQ(found.step_seconds.real, 2);
  ASSERT_EQ(found.operations.size(), 3);
  EXPECT_EQ(found.operations[0].name, "softmax");
  EXPECT_NEAR(found.operations[1].predicted.value_or(0), 1e-3, 1e-6);
  EXPECT_NEAR(found.operations[2].predicted.value_or(0), 4e-3, 1e-6);
}

TEST(StepTime, NoProductBeatsTheDataSheetAndEverySplitAddsUp) {
  std::mt19937 random(6);  // NOLINT(bugprone-random-generator-seed): a test repeats.
  const auto size = [&] { return std::int64_t{1} + static_cast<std::int64_t>(random() % (2U << (random() % 13))); };
  for (const Gpu& gpu : gpus()) {
    TimedScript script(gpu.name);
    for (int index = 0; index < 20; ++index) {
      const Work work = product_work({1, size(), size(), size()}, index % 2 == 0 ? "fp32" : "fp16");
      EXPECT_LT(1e12 * teraflops(gpu.name, work), gpu.flops_per_second.at(work.arithmetic)) << gpu.name;
      script.run(work, index % 3).run(streamed(1e4 * static_cast<double>(size())));
    }
    const StepTime time = script.step();
    for (const auto& shares : {time.bounds, time.phases, time.modules, time.operations}) {
      const auto add = [](double sum, const TimeShare& share) { return sum + share.seconds; };
      EXPECT_NEAR(std::accumulate(shares.begin(), shares.end(), 0.0, add) / time.step_seconds, 1, 1e-9);
    }
    EXPECT_LT(time.low_seconds, time.step_seconds);
    EXPECT_GT(time.high_seconds, time.step_seconds);
  }
}

TEST(StepTime, TheRangeIsWiderForWorkThatWasNotChecked) {
  const auto spread = [](const char* arithmetic) {
    const StepTime time = TimedScript().run(product_work({1, 8192, 8192, 8192}, arithmetic)).step();
    return time.high_seconds / time.low_seconds;
  };
  EXPECT_GT(spread("fp64"), 1.2 * spread("bf16"));
}

TEST(StepTime, AMissingRateIsNamedAndOnlyMattersWhereItIsUsed) {
  TimedScript script;
  script.recording.gpu.flops_per_second.erase("bf16");
  EXPECT_TRUE(summarize(std::make_shared<Recording>(script.run(product_work({1, 8, 8, 8}, "fp32")).recording)).time);
  const Estimate estimate =
      summarize(std::make_shared<Recording>(script.run(product_work({1, 8, 8, 8}, "bf16")).recording));
  EXPECT_FALSE(estimate.time);
  EXPECT_NE(estimate.why_no_time.find("flops_per_second.bf16"), std::string::npos);
  EXPECT_THROW(predict_time(script.recording, {{"bandwith_share", 1}}), UsageError);
}

}  // namespace
}  // namespace dryfit
