#include <gtest/gtest.h>

#include <numeric>
#include <random>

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

// From XLA's matmul_interpolator_data.h, github.com/mag-/gpu_benchmark and NVIDIA's forum: see data/time_model.json.
TEST(StepTime, TensorCoreProductsAreNearPublishedRates) {
  const std::vector<std::tuple<const char*, MatrixShape, const char*, double>> published = {
      {"h100-80gb", {4, 2048, 2048, 4096}, "bf16", 779},  {"h100-80gb", {1, 4096, 2048, 1024}, "bf16", 593},
      {"h100-80gb", {1, 1024, 1024, 4096}, "bf16", 470},  {"h100-80gb", {2, 2048, 1024, 512}, "bf16", 342},
      {"h100-80gb", {4, 2048, 4096, 2048}, "tf32", 329},  {"h100-80gb-pcie", {1, 6912, 16384, 2048}, "bf16", 500},
      {"a100-80gb", {1, 6912, 16384, 2048}, "bf16", 268}, {"l40s", {1, 4416, 3776, 3072}, "bf16", 252},
      {"rtx4090", {1, 15360, 6784, 8192}, "bf16", 178},   {"t4", {1, 4096, 4096, 4096}, "fp16", 24}};
  for (const auto& [gpu, shape, arithmetic, rate] : published) {
    EXPECT_NEAR(teraflops(gpu, product_work(shape, arithmetic)) / rate, 1, 0.2) << gpu << " " << rate;
  }
}

// From the FlashAttention-2 and -3 papers: forward, 16k tokens, no mask.
TEST(StepTime, FusedAttentionIsNearPublishedRates) {
  const std::vector<std::tuple<const char*, const char*, std::int64_t, double>> published = {
      {"h100-80gb", "flash", 64, 324},
      {"h100-80gb", "flash", 128, 370},
      {"h100-80gb", "cudnn", 64, 413},
      {"h100-80gb", "cudnn", 128, 595},
      {"a100-80gb", "flash", 128, 0.73 * 312}};
  for (const auto& [gpu, kernel, width, rate] : published) {
    Work work = product_work({16, 16384, 16384, width}, "bf16");
    work.kind = KernelKind::attention;
    work.by_cudnn = std::string_view(kernel) == "cudnn";
    if (std::string_view(kernel) == "efficient") work.form = KernelForm::efficient_attention;
    work.flops *= 2;
    work.bytes_moved = 1e8;
    EXPECT_NEAR(teraflops(gpu, work) / rate, 1, 0.15) << gpu << " " << kernel << " " << width;
  }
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
  EXPECT_GT(spread("bf16"), 1.2 * spread("fp32"));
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
