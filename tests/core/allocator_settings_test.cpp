#include "dryfit/allocator_settings.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "dryfit/error.h"

namespace dryfit {
namespace {

using Divisions = decltype(AllocatorSettings::roundup_power2_divisions);

TEST(AllocatorSettings, EmptyTextGivesTheDefaults) {
  EXPECT_EQ(AllocatorSettings::parse(""), AllocatorSettings{});
  EXPECT_EQ(AllocatorSettings{}.text(), "");
}

TEST(AllocatorSettings, ReadsEveryKeyWhateverTheSpacing) {
  const auto settings = AllocatorSettings::parse(
      " expandable_segments : True, max_split_size_mb:128,max_non_split_rounding_mb:64,large_segment_size_mb:32,"
      "garbage_collection_threshold:0.6,per_process_memory_fraction:.5,throw_on_cudamalloc_oom:True,");
  EXPECT_TRUE(settings.expandable_segments);
  EXPECT_EQ(settings.max_split_size_bytes, 128 * kMiB);
  EXPECT_EQ(settings.max_non_split_rounding_bytes, 64 * kMiB);
  EXPECT_EQ(settings.large_segment_bytes, 32 * kMiB);
  EXPECT_EQ(settings.garbage_collection_threshold, 0.6);
  EXPECT_EQ(settings.per_process_memory_fraction, 0.5);
  EXPECT_TRUE(settings.throw_on_cudamalloc_oom);
  EXPECT_EQ(AllocatorSettings::parse(settings.text()), settings);
}

TEST(AllocatorSettings, ReadsDivisionsInBothForms) {
  const auto divisions = [](const std::string& value) {
    const auto settings = AllocatorSettings::parse("roundup_power2_divisions:" + value + ",backend:native");
    EXPECT_EQ(AllocatorSettings::parse(settings.text()), settings) << value;
    return settings.roundup_power2_divisions;
  };
  EXPECT_EQ(divisions("4"), (Divisions{4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4}));
  EXPECT_EQ(divisions("[4:2,32:8,>:4]"), (Divisions{2, 2, 2, 0, 0, 8, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4}));
  EXPECT_EQ(divisions("[1:8]"), (Divisions{8}));
  EXPECT_EQ(divisions("[1:0,1048576:2]").back(), 2);
}

TEST(AllocatorSettings, IgnoresKeysThatMoveNoDeviceMemory) {
  EXPECT_EQ(AllocatorSettings::parse(
                "pinned_use_cuda_host_register:True,pinned_num_register_threads:8,release_lock_on_cudamalloc:True"),
            AllocatorSettings{});
}

TEST(AllocatorSettings, AnUpdateResetsOnlyWhatPyTorchResets) {
  const auto before =
      AllocatorSettings::parse("expandable_segments:True,max_split_size_mb:64,roundup_power2_divisions:2");
  EXPECT_EQ(before.updated("garbage_collection_threshold:0.5").text(),
            "expandable_segments:True,garbage_collection_threshold:0.5");
}

TEST(AllocatorSettings, MistakesAreExplained) {
  const std::pair<const char*, const char*> cases[] = {
      {"expandable_segment:True", "Did you mean expandable_segments?"},
      {"expandable_segments:true", "True or False"},
      {"expandable_segments=True", "expandable_segments:VALUE"},
      {"expandable_segments", "expandable_segments:VALUE"},
      {"max_split_size_mb:19", "at least 20"},
      {"max_split_size_mb:128;backend:native", "Put a comma"},
      {"max_split_size_mb:1GB", "whole number of MiB"},
      {"max_split_size_mb:30,large_segment_size_mb:40", "at least 40"},
      {"large_segment_size_mb:10", "at least 11"},
      {"garbage_collection_threshold:1", "below 1"},
      {"per_process_memory_fraction:nan", "from 0 to 1"},
      {"roundup_power2_divisions:3", "power of two"},
      {"roundup_power2_divisions:[3:2]", "power of two"},
      {"roundup_power2_divisions:[4:2", "Close the list"},
      {"pinned_num_register_threads:many", "whole number"},
      {"backend:cudaMallocAsync", "Use backend:native"},
      {"\x1b[2J:1", "\\x1b"},
  };
  for (const auto& [text, advice] : cases) {
    try {
      AllocatorSettings::parse(text);
      ADD_FAILURE() << text << " was accepted";
    } catch (const UsageError& error) {
      EXPECT_NE(std::string(error.what()).find(advice), std::string::npos) << error.what();
    }
  }
}

TEST(AllocatorSettingsDeathTest, TheOlderVariableWins) {
  // In a child process, so that this one's environment stays as it is.
  const auto check = [] {
    ::unsetenv("PYTORCH_CUDA_ALLOC_CONF");
    ::unsetenv("PYTORCH_HIP_ALLOC_CONF");
    ::setenv("PYTORCH_ALLOC_CONF", "new", 1);
    const std::string alone = AllocatorSettings::environment_text();
    ::setenv("PYTORCH_CUDA_ALLOC_CONF", "old", 1);
    std::_Exit(alone == "new" && AllocatorSettings::environment_text() == "old" ? 0 : 1);
  };
  EXPECT_EXIT(check(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace dryfit
