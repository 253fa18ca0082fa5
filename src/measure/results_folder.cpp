#include "measure/results_folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/files.h"
#include "base/text.h"

namespace dryfit {
namespace {

constexpr const char* kStudyFile = "measure.json";
constexpr const char* kRowsFile = "measure.csv";
constexpr const char* kWhatIfFile = "what_if.csv";
constexpr const char* kOtherResultsFix = "Choose another --results-dir, or replace its results with --restart.";

void make_results_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) throw Error(fmt::format("Cannot make the folder {}: {}.", printable(folder.string()), error.message()));
}

void check_same_facts(const std::filesystem::path& folder, const Study::Facts& before, const Study::Facts& now) {
  std::map<std::string, std::array<std::string, 2>> values = {{"batch", {"1", "1"}}};  // The default, if not listed.
  for (const auto& [name, value] : before) values[name][0] = value.empty() ? "on" : value;
  for (const auto& [name, value] : now) values[name][1] = value.empty() ? "on" : value;
  for (const auto& [name, both] : values) {
    if (both[0] == both[1]) continue;
    const auto shown = [](const std::string& value) { return value.empty() ? "unset" : value; };
    throw UsageError(fmt::format("{} holds results for {} {}, not {}. {}", printable(folder.string()), name,
                                 shown(both[0]), shown(both[1]), kOtherResultsFix));
  }
}

template <typename Item, typename Key>
void merge_by(std::vector<Item>& stored, const std::vector<Item>& newer, const Key& key) {
  for (const Item& item : newer) {
    const auto found = std::ranges::find(stored, key(item), key);
    if constexpr (requires { item.skipped; }) {
      if (item.skipped && found != stored.end() && !found->skipped) continue;
    }
    (found == stored.end() ? stored.emplace_back() : *found) = item;
  }
}

}  // namespace

ResultsFolder::ResultsFolder(std::filesystem::path folder, const Study& fresh, bool restart)
    : folder_(std::move(folder)), stored_(fresh) {
  if (folder_.empty()) return;
  make_results_folder(folder_);
  const bool resumes = !restart && std::filesystem::exists(folder_ / kStudyFile);
  for (const char* file : {kStudyFile, kRowsFile, kWhatIfFile}) {
    check_writable(folder_ / file, /*overwrite=*/true);
    if (restart || resumes || !std::filesystem::exists(folder_ / file)) continue;
    throw Error(fmt::format("{} holds {}, but no {} to resume from. {}", printable(folder_.string()), file, kStudyFile,
                            kOtherResultsFix));
  }
  if (!resumes) return;
  try {
    stored_ = Study::load(folder_ / kStudyFile);
  } catch (const Error& error) {
    throw Error(fmt::format("{} {}", error.what(), kOtherResultsFix));
  }
  check_same_facts(folder_, stored_.settings, fresh.settings);
  check_same_facts(folder_, stored_.machine, fresh.machine);
}

void ResultsFolder::check_same_model(const std::string& name, const std::string& fingerprint) const {
  const auto earlier = std::ranges::find(stored_.models, name, &Study::Facts::value_type::first);
  if (earlier == stored_.models.end() || earlier->second == fingerprint) return;
  const auto has_figures = [&](const auto& item) { return item.model == name && !item.skipped; };
  if (std::ranges::none_of(stored_.rows, has_figures) && std::ranges::none_of(stored_.what_if, has_figures)) return;
  throw UsageError(fmt::format("{} holds results for a {} with {}, not {}. {}", printable(folder_.string()),
                               printable(name), printable(earlier->second), fingerprint, kOtherResultsFix));
}

void ResultsFolder::store(const Study& study) {
  if (folder_.empty()) return;
  if (study.settings.size() > stored_.settings.size()) stored_.settings = study.settings;  // They gained the batch.
  merge_by(stored_.models, study.models, [](const auto& model) { return model.first; });
  merge_by(stored_.rows, study.rows, [](const MeasuredCase& row) { return std::pair(row.model, row.gradient_case); });
  merge_by(stored_.what_if, study.what_if, [](const WhatIf& what_if) { return what_if.model; });
  merge_by(stored_.assumptions, study.assumptions, [](const std::string& text) { return text; });
  stored_.save(folder_ / kStudyFile, true);
  write_file(folder_ / kRowsFile, to_csv(stored_), true);
  if (!stored_.what_if.empty() || std::filesystem::exists(folder_ / kWhatIfFile)) {
    write_file(folder_ / kWhatIfFile, to_csv(stored_.what_if), true);
  }
}

void append_line(const std::filesystem::path& path, const std::string& line) {
  make_results_folder(path.parent_path());
  std::string text = std::filesystem::exists(path) ? read_text_file(path) : "";
  if (!text.empty() && !text.ends_with('\n')) text += '\n';
  write_file(path, text + line + '\n', true);
}

void append_csv(const std::filesystem::path& path, const std::string& table) {
  make_results_folder(path.parent_path());
  const std::string header(first_line(table));
  std::string text = std::filesystem::exists(path) ? read_text_file(path) : header;
  if (trim(first_line(text)) != header) {
    throw Error(fmt::format("{} has other columns than these results. Move it away.", printable(path.string())));
  }
  if (!text.ends_with('\n')) text += '\n';
  write_file(path, text + table.substr(header.size() + 1), true);
}

}  // namespace dryfit
