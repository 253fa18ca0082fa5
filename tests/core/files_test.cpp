#include "base/files.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <string>

#include "../fuzz/readers.h"
#include "base/json.h"
#include "base/text.h"
#include "core/recording/recording_file.h"

namespace dryfit {
namespace {

const std::filesystem::path kTestsFolder = DRYFIT_SOURCE_DIR "/tests";

std::string first_version() { return read_file(kTestsFolder / "fixtures/recording-v1.json"); }

/// Why the text is no Recording; empty if it is one.
std::string refusal_of(std::string text) {
  try {
    static_cast<void>(SavedFile(std::move(text), "a.json").recording());
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

testing::AssertionResult refused_for(std::string text, std::string_view cause) {
  const std::string message = refusal_of(std::move(text));
  if (message.starts_with("Cannot read a.json: ") && message.find(cause) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the message is '" << message << "'";
}

std::string with_value(const char* pointer, const Json& value) {
  Json object = Json::parse(first_version());
  object[Json::json_pointer(pointer)] = value;
  object.erase("checksum");
  return object.dump();
}

TEST(RecordingFile, IsTheSameAfterSavingAndAfterReformatting) {
  const std::string saved = serialize(SavedFile(first_version(), "a").recording());
  EXPECT_EQ(serialize(SavedFile(saved, "a").recording()), saved);
  const std::string sorted_and_indented = nlohmann::json::parse(saved).dump(2);
  EXPECT_EQ(serialize(SavedFile(sorted_and_indented, "a").recording()), saved);
  EXPECT_EQ(refusal_of(serialize(Recording{})), "");
}

std::string second_version() { return serialize(SavedFile(first_version(), "a").recording()); }

TEST(RecordingFile, KeepsAllOfTheFirstVersion) {
  const Json first = Json::parse(first_version());
  const Json second = Json::parse(second_version());
  const Json changes = Json::diff(first, second);
  for (const Json& change : changes) {
    const auto path = change["path"].get<std::string>();
    EXPECT_TRUE(change["op"] == "add" || path == "/version" || path == "/checksum" || path == "/events") << change;
  }
  EXPECT_EQ(SavedFile(second.dump(), "a").recording().events, SavedFile(first.dump(), "a").recording().events);
  EXPECT_EQ(std::ssize(SavedFile(first.dump(), "a").recording().events),
            std::ranges::count(first["events"].get<std::string>(), ';'));
}

TEST(RecordingFile, OpensWithFieldsAndColumnsThatItDoesNotKnow) {
  Json later = Json::parse(second_version());
  for (const char* pointer :
       {"/added", "/job/added", "/gpu/added", "/gpu/flops_per_second/fp2", "/signatures/0/work/added"}) {
    later[Json::json_pointer(pointer)] = 7;
  }
  EXPECT_EQ(serialize(SavedFile(later.dump(), "a").recording()), second_version());
  later.erase("checksum");
  later["columns"]["events"].push_back("added");
  later["events"] = join(split(later["events"].get<std::string>(), ';'), ",0.5;");
  EXPECT_EQ(serialize(SavedFile(later.dump(), "a").recording()), second_version());
}

TEST(RecordingFile, GivesAbsentFieldsTheirDefaultsUnlessTheyWereLost) {
  Json file = Json::parse(second_version());
  file["signatures"][0]["work"].erase("checked");
  file.erase("cut_short");
  EXPECT_TRUE(refused_for(file.dump(), "checksum"));
  file.erase("checksum");
  EXPECT_FALSE(SavedFile(file.dump(), "a").recording().signatures[0].work.checked);
  file.erase("gpu");
  EXPECT_TRUE(refused_for(file.dump(), "no GPU"));
}

TEST(RecordingFile, IsRefusedWhereverItIsCut) {
  const std::string whole = first_version();
  for (std::size_t length = 1; length + 1 < whole.size(); length += 41) {
    EXPECT_TRUE(refused_for(whole.substr(0, length), "cut short")) << length;
  }
  EXPECT_TRUE(refused_for("", "empty"));
}

void expect_changes_to_be_noticed(const std::string& whole) {
  for (std::size_t at = whole.find("\"allocations\":\""); at < whole.size(); at += 17) {
    if (std::isdigit(whole[at]) == 0) continue;
    std::string changed = whole;
    changed[at] ^= 1;
    EXPECT_TRUE(refused_for(changed, "checksum")) << at;
  }
  for (const char* pointer : {"/memory_limit_bytes", "/gpu/context_bytes", "/signatures/0/work/flops"}) {
    Json changed = Json::parse(whole);
    changed[Json::json_pointer(pointer)] = 7;
    EXPECT_TRUE(refused_for(changed.dump(), "checksum")) << pointer;
  }
}

TEST(RecordingFile, IsRefusedIfAnyFigureChanged) {
  expect_changes_to_be_noticed(first_version());
  expect_changes_to_be_noticed(second_version());
}

TEST(RecordingFile, NamesWhatIsWrongWithIt) {
  EXPECT_TRUE(refused_for("[1, 2]", "not a dryfit recording"));
  EXPECT_TRUE(refused_for(R"({"schema": 1, "fits": true})", "what --json prints"));
  EXPECT_TRUE(refused_for(with_value("/format", "dryfit-profile"), "'dryfit profile'"));
  EXPECT_TRUE(refused_for(with_value("/version", Recording::kFormatVersion + 1), "newer"));
  EXPECT_TRUE(refused_for(with_value("/modules/1/parent", 1), "a module's parent"));
  EXPECT_TRUE(refused_for(with_value("/modules/1/parent", std::int64_t{1} << 32), "out of range"));
  EXPECT_TRUE(refused_for(with_value("/steps/0/end", 1'000'000), "a step"));
  EXPECT_TRUE(refused_for(with_value("/events", 3), "damaged"));
}

TEST(Limits, AreNamedWhenTheyAreBroken) {
  EXPECT_TRUE(refused_for(std::string(100, '[') + std::string(100, ']'), "not a dryfit recording"));
  EXPECT_TRUE(refused_for(std::string(101, '[') + std::string(101, ']'), "limit of 100"));
  std::string keys = "{";
  for (int key = 0; key < 1000; ++key) keys += "\"" + std::to_string(key) + "\":0,";
  EXPECT_TRUE(refused_for(keys + R"("last":0})", "limit of 1,000"));
  EXPECT_TRUE(refused_for("[" + std::string(20'000'000, ','), "limit of 20,000,000"));
  Recording deep;
  for (Index parent = kNone; parent < 1000; ++parent) deep.modules.push_back({"m", "M", parent});
  EXPECT_TRUE(refused_for(serialize(deep), "limit of 1000"));
}

TEST(Limits, AHugeFileIsRefusedUnread) {
  const auto file = std::filesystem::temp_directory_path() / ("dryfit-huge-" + std::to_string(::getpid()));
  write_file(file, "", true);
  std::filesystem::resize_file(file, (2 * kGiB) + 1);
  EXPECT_THROW(read_file(file), Error);
  std::filesystem::remove(file);
}

TEST(Writing, LeavesADanglingLinkAlone) {
  const auto link = std::filesystem::temp_directory_path() / ("dryfit-link-" + std::to_string(::getpid()));
  std::filesystem::create_symlink("nowhere", link);
  EXPECT_THROW(write_file(link, "new", false), Error);
  EXPECT_TRUE(std::filesystem::is_symlink(link));
  std::filesystem::remove(link);
}

TEST(Text, InvalidUtf8IsEscaped) {
  EXPECT_EQ(printable("\xe0\x80\x9b"), R"(\xe0\x80\x9b)");
  EXPECT_EQ(printable("\xed\xa0\x80"), R"(\xed\xa0\x80)");
  EXPECT_EQ(printable("\xf4\x90\x80\x80"), R"(\xf4\x90\x80\x80)");
  EXPECT_EQ(printable("größe 層 😀"), "größe 層 😀");
}

TEST(Readers, AcceptEachFixtureExactlyOnce) {
  for (const auto& entry : std::filesystem::directory_iterator(kTestsFolder / "fixtures")) {
    EXPECT_EQ(fuzz::read_every_way(entry), 1) << entry;
  }
}

TEST(Readers, SurviveWhatTheFuzzerFound) {
  for (const auto& entry : std::filesystem::directory_iterator(kTestsFolder / "fuzz/findings")) {
    EXPECT_NO_THROW(fuzz::read_every_way(entry)) << entry;
  }
}

}  // namespace
}  // namespace dryfit
