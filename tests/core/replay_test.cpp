#include "dryfit/replay.h"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <random>

#include "base/files.h"
#include "base/text.h"
#include "dryfit/error.h"
#include "dryfit/units.h"

namespace dryfit {
namespace {

namespace fs = std::filesystem;

// Sizes and addresses in these helpers are in MiB.
std::string line(std::string_view action, std::int64_t address, std::int64_t size) {
  return fmt::format("{{\"action\":\"{}\",\"addr\":{},\"size\":{},\"stream\":0}}\n", action, address * kMiB,
                     size * kMiB);
}

std::string fresh(std::int64_t address, std::int64_t size) {
  return line("segment_alloc", address, size) + line("alloc", address, size);
}

std::string freed(std::int64_t address, std::int64_t size) {
  return line("free_requested", address, size) + line("free_completed", address, size);
}

// Pieces of a pickle.
std::string text(std::string_view value) { return fmt::format("\x8c{}{}", static_cast<char>(value.size()), value); }

std::string mib(std::int64_t count) {
  std::string bytes = "\x8a\x08";
  for (int shift = 0; shift < 64; shift += 8) bytes += static_cast<char>(count * kMiB >> shift);
  return bytes;
}

std::string list(const std::vector<std::string>& items) { return "(" + join(items, "") + "l"; }

std::string dict(const std::vector<std::pair<std::string, std::string>>& entries) {
  std::string bytes = "(";
  for (const auto& [key, value] : entries) bytes += text(key) + value;
  return bytes + "d";
}

std::string event(std::string_view action, std::int64_t address, std::int64_t size) {
  return dict({{"action", text(action)},
               {action == "oom" ? "device_free" : "addr", mib(address)},
               {"size", mib(size)},
               {"stream", mib(0)}});
}

// A negative size stands for a cached block.
std::string segment(std::int64_t address, const std::vector<std::int64_t>& sizes, bool expandable = false) {
  std::vector<std::string> blocks;
  std::int64_t total = 0;
  for (const std::int64_t size : sizes) {
    blocks.push_back(
        dict({{"size", mib(std::abs(size))}, {"state", text(size < 0 ? "inactive" : "active_allocated")}}));
    total += std::abs(size);
  }
  return dict({{"device", mib(0)},
               {"address", mib(address)},
               {"total_size", mib(total)},
               {"stream", mib(0)},
               {"is_expandable", expandable ? "\x88" : "\x89"},
               {"blocks", list(blocks)}});
}

std::string snapshot(const std::vector<std::string>& segments, const std::vector<std::string>& events,
                     std::string_view settings = "") {
  return "\x80\x04" +
         dict({{"segments", list(segments)},
               {"device_traces", list({list(events), list({})})},
               {"allocator_settings", dict({{"PYTORCH_CUDA_ALLOC_CONF", text(settings)}})}}) +
         ".";
}

ReplayOptions with(std::optional<std::string> allocator, std::optional<std::int64_t> memory_mib = {}) {
  return {std::move(allocator), memory_mib ? std::optional(*memory_mib * kMiB) : std::nullopt, {}};
}

bool has(std::string_view whole, std::string_view part) { return whole.find(part) != std::string_view::npos; }

class Replay : public testing::Test {
 protected:
  void TearDown() override { fs::remove(path_); }

  ReplayResult run(std::string_view contents, const ReplayOptions& options = {}) {
    write_file(path_, contents, true);
    return replay(path_, options);
  }

  // Every failure is one line that names the file.
  std::string failure(std::string_view contents, const ReplayOptions& options = {}) {
    try {
      run(contents, options);
    } catch (const Error& error) {
      EXPECT_TRUE(has(error.what(), path_.string()) && !has(error.what(), "\n")) << error.what();
      return error.what();
    }
    return "";
  }

  const fs::path path_ = fs::temp_directory_path() / fmt::format("dryfit-replay-{}", ::getpid());
  // Each request is too large for the segments cached before it.
  const std::string growing_ =
      fresh(9000, 100) + freed(9000, 100) + fresh(8000, 200) + freed(8000, 200) + fresh(7000, 300);
  // 20 MiB pin a segment of 200, so 300 more do not fit on a card of 400.
  const std::string pinned_ =
      snapshot({segment(9000, {20, -180})},
               {event("segment_alloc", 9000, 200), event("alloc", 9000, 200), event("free_completed", 9000, 200),
                event("alloc", 9000, 20), event("oom", 200, 300)});
};

TEST_F(Replay, FindsTheSettingThatAvoidsFragmentation) {
  const ReplayResult result = run(growing_);
  EXPECT_TRUE(result.reproduced);
  EXPECT_EQ(result.runs.at(0).reserved.peak_bytes, 600 * kMiB);
  EXPECT_EQ(result.runs.at(0).peak_allocated_bytes, 300 * kMiB);
  EXPECT_EQ(result.runs.at(result.better_run.value()).allocator, "expandable_segments:True");
  EXPECT_TRUE(has(to_text(result), "300 MiB (50%) lower"));
  EXPECT_TRUE(has(to_json(result), fmt::format("\n  \"peak_reserved_bytes\": {},", 600 * kMiB)));
}

TEST_F(Replay, TheSettingsAskedForComeFirst) {
  const ReplayResult result = run(growing_, with("expandable_segments:True"));
  EXPECT_EQ(result.runs.at(0).reserved.peak_bytes, 300 * kMiB);
  EXPECT_TRUE(result.runs.at(1).recorded_settings);
  EXPECT_FALSE(result.better_run);
  EXPECT_THROW(run(growing_, with("expandable:True")), UsageError);
}

TEST_F(Replay, ALimitForcesReleasesAndThenFailures) {
  const ReplayRun tight = run(growing_, with({}, 300)).runs.at(0);
  EXPECT_TRUE(tight.fits());
  EXPECT_EQ(tight.retries, 1);
  EXPECT_EQ(run(growing_, with({}, 299)).runs.at(0).failed_requests, 1);
}

TEST_F(Replay, RecordedSegmentsAreNeverAnInput) {
  const ReplayResult result = run(line("segment_alloc", 9000, 500) + line("alloc", 9000, 100));
  EXPECT_FALSE(result.reproduced);
  EXPECT_EQ(result.runs.at(0).reserved.peak_bytes, 100 * kMiB);
  EXPECT_TRUE(has(join(result.assumptions, " "), "approximate"));
}

TEST_F(Replay, ABlockAwaitingItsFreeIsNeitherAllocatedNorCached) {
  const ReplayResult result = run(fresh(9000, 100) + line("free_requested", 9000, 100) + fresh(8000, 100));
  EXPECT_TRUE(result.reproduced);
  EXPECT_EQ(result.runs.at(0).peak_allocated_bytes, 100 * kMiB);
}

TEST_F(Replay, OnlyForcedReleasesGiveWayToALargerLimit) {
  const std::string released = fresh(9000, 100) + freed(9000, 100) + line("segment_free", 9000, 100);
  EXPECT_EQ(run(released + fresh(8000, 200)).runs.at(0).reserved.peak_bytes, 200 * kMiB);
  EXPECT_EQ(run(released + fresh(8000, 200), with({}, 1000)).runs.at(0).reserved.peak_bytes, 300 * kMiB);
  EXPECT_EQ(run(released, with({}, 1000)).runs.at(0).reserved.final_bytes, 0);
}

TEST_F(Replay, TriesARecordedFailureAgainUnderEachSetting) {
  const ReplayResult result = run(pinned_);
  EXPECT_EQ(result.out_of_memory.at(0).capacity_bytes, 400 * kMiB);
  EXPECT_EQ(result.runs.at(0).repeated_out_of_memory, 1);
  EXPECT_EQ(result.runs.at(result.better_run.value()).allocator, "expandable_segments:True");
  EXPECT_TRUE(has(to_text(result), "would not have run out"));
  EXPECT_TRUE(run(pinned_, with({}, 500)).runs.at(0).fits());
  EXPECT_TRUE(has(to_text(run(pinned_, with({}, 300))), "None of these settings"));
}

TEST_F(Replay, RewindsToTheStartOfAHistoryThatBeganMidRun) {
  const ReplayResult result =
      run(snapshot({segment(7000, {200}), segment(9000, {30, 40, -30})},
                   {event("free_completed", 8000, 50), event("segment_free", 8000, 50), event("alloc", 9030, 40),
                    event("segment_alloc", 7000, 200), event("alloc", 7000, 200)}));
  EXPECT_TRUE(result.reproduced);
  EXPECT_EQ(result.runs.at(0).reserved.peak_bytes, 300 * kMiB);
  // Packed, the defaults need only the 270 MiB that are alive, and no setting does better.
  EXPECT_TRUE(result.runs.at(1).packed_start);
  EXPECT_EQ(result.runs.at(1).reserved.peak_bytes, 270 * kMiB);
  EXPECT_TRUE(result.gain_is_doubtful);
}

TEST_F(Replay, AStartBeyondTheLimitIsPacked) {
  const std::string trace = line("init_segment", 9000, 500) + line("init_block", 9000, 100) + line("alloc", 9100, 100);
  EXPECT_EQ(run(trace, with({}, 200)).runs.at(0).reserved.peak_bytes, 200 * kMiB);
  EXPECT_FALSE(run(trace, with({}, 150)).runs.at(0).fits());
}

TEST_F(Replay, RewindsExpandableSegments) {
  // At the start, the range's first 40 MiB are unmapped and its last 40 cached.
  const ReplayResult result =
      run(snapshot({segment(9000, {50, 30}, true)},
                   {event("segment_unmap", 9080, 40), event("segment_map", 9000, 40), event("alloc", 9000, 50)}));
  EXPECT_TRUE(result.reproduced);
  EXPECT_EQ(result.runs.at(0).allocator, "expandable_segments:True");
  EXPECT_EQ(result.recorded.peak_bytes, 80 * kMiB);
}

TEST_F(Replay, UsesTheSettingsThatASnapshotStates) {
  const auto stating = [&](std::string_view settings) {
    return run(snapshot({segment(9000, {80})}, {event("segment_alloc", 9000, 80), event("alloc", 9000, 65)}, settings));
  };
  EXPECT_TRUE(stating("roundup_power2_divisions:4").reproduced);
  EXPECT_TRUE(has(stating("from_the_future:1").assumptions.at(0), "cannot read"));
}

TEST_F(Replay, ExplainsWhatIsWrongWithAFile) {
  const std::pair<std::string, const char*> cases[] = {
      {"", "it is empty"},
      {"PK\x03\x04", "not a memory snapshot"},
      {snapshot({segment(9000, {20})}, {}), "_record_memory_history()"},
      {"\x80\x04" + list({segment(9000, {20})}) + ".", "_record_memory_history()"},
      {"\x80\x04}.", "'segments' is missing"},
      {"\x80\x02\x63\x62uiltins\nlen\n.", "Nothing was run"},
      {pinned_.substr(0, 100), "cut short"},
      {snapshot({segment(9000, {20}), segment(9010, {20})}, {event("oom", 0, 30)}), "overlaps"},
      {growing_ + "{\"action\":", "at line 11"},
      {"{\"action\":\"alloc\",\"addr\":0,\"size\":\"big\"}", "no whole number 'size'"},
      {line("malloc", 9000, 1), "unknown action"},
      {line("alloc", 9000, -1), "impossible size"},
      {fresh(9000, 20) + line("alloc", 9000, 20), "twice"},
      {freed(9000, 20), "not allocated"},
      {line("init_block", 9000, 20) + fresh(8000, 20), "lies in no segment"},
  };
  for (const auto& [contents, cause] : cases) EXPECT_PRED2(has, failure(contents), cause);
  EXPECT_PRED2(has, failure(pinned_, {{}, {}, 1}), "Give --device 0");
}

TEST_F(Replay, RandomDamageIsReplayedOrExplained) {
  std::mt19937 random(1);
  int explained = 0;
  for (int round = 0; round < 60; ++round) {
    std::string contents = round % 2 == 0 ? pinned_ : growing_;
    contents[random() % contents.size()] = static_cast<char>(random());
    explained += failure(contents).empty() ? 0 : 1;
  }
  EXPECT_GT(explained, 0);
}

TEST(ReplayReference, ReproducesEveryTraceFromARealGpu) {
  const char* chosen = std::getenv("DRYFIT_REFERENCE");
  const fs::path folder = chosen != nullptr ? chosen : DRYFIT_SOURCE_DIR "/../shared/reference";
  if (!fs::exists(folder / "traces.csv"))
    GTEST_SKIP() << "The traces are not part of the repository, and " << folder << " is absent.";
  const std::vector<std::string> rows = split(trim(read_text_file(folder / "traces.csv")), '\n');
  ASSERT_GT(rows.size(), 1U);
  for (auto row = rows.begin() + 1; row != rows.end(); ++row) {
    const std::vector<std::string> cells = split(*row, ',');
    SCOPED_TRACE(cells.at(0));
    const ReplayResult result = replay(folder / cells.at(0));
    const ReplayRun& run = result.runs.at(0);
    EXPECT_EQ(run.allocator, cells.at(1) == "1" ? "expandable_segments:True" : "");
    EXPECT_EQ(run.reserved.segment_bytes, result.recorded.segment_bytes);
    EXPECT_EQ(run.reserved.peak_bytes, std::stoll(cells.at(2)));
    EXPECT_EQ(run.reserved.final_bytes, std::stoll(cells.at(3)));
  }
}

}  // namespace
}  // namespace dryfit
