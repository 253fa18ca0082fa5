#include "sandbox/cache.h"

#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "dryfit/error.h"
#include "dryfit/units.h"

namespace dryfit::sandbox {
namespace {

constexpr std::int64_t kUsualLimitBytes = std::int64_t{20} << 30;
constexpr const char* kIndex = "index";

std::int64_t limit_from_environment() {
  const char* const given = std::getenv("DRYFIT_CACHE_SIZE");
  if (given == nullptr || given[0] == '\0') return kUsualLimitBytes;
  try {
    return std::string_view(given) == "0" ? 0 : parse_memory(given).value();
  } catch (const std::exception&) {
    throw UsageError("DRYFIT_CACHE_SIZE is no size. Give one such as 50GiB, or 0 for no cache.");
  }
}

std::int64_t bytes_on_disk(const fs::path& path) {
  constexpr std::int64_t kBlockBytes = 512;
  struct stat status{};
  if (::lstat(path.c_str(), &status) != 0) return 0;
  std::int64_t bytes = status.st_blocks * kBlockBytes;
  for (const fs::path& entry : S_ISDIR(status.st_mode) ? entries_of(path) : std::vector<fs::path>())
    bytes += bytes_on_disk(entry);
  return bytes;
}

}  // namespace

std::string state_of(const fs::path& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) != 0) return {};
  if (!S_ISDIR(status.st_mode)) {
    return fmt::format("{} {} {} {}.{}", status.st_ino, status.st_mode, status.st_size, status.st_mtim.tv_sec,
                       status.st_mtim.tv_nsec);
  }
  std::size_t names = 0;
  for (const fs::path& entry : entries_of(path)) {
    if (entry.filename() != "__pycache__") names += std::hash<std::string>()(entry.filename());
  }
  return fmt::format("folder {}", names);
}

std::string state_of_input(const fs::path& path) {
  std::error_code ignored;
  const fs::path target = fs::weakly_canonical(path, ignored);
  return state_of(target) + (target == path ? "" : target.string());
}

Cache::Cache()
    : limit_bytes_(limit_from_environment()),
      lock_(::open((own_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)) {
  TEMP_FAILURE_RETRY(::flock(lock_.number(), LOCK_EX));
  ::mkdir(entries_.c_str(), S_IRWXU);
}

std::vector<std::string> Cache::names(std::string_view start) const {
  std::vector<std::string> found;
  for (const fs::path& entry : entries_of(entries_)) {
    if (entry.filename().native().starts_with(start)) found.push_back(entry.filename());
  }
  return found;
}

std::optional<CacheEntry> Cache::take(const std::string& name, const fs::path& folder) {
  const fs::path place = entries_ / name;
  if (limit_bytes_ == 0 || !fs::exists(place)) return std::nullopt;
  try {
    // As CBOR, since a path need not be UTF-8.
    const auto index = nlohmann::json::from_cbor(std::ifstream(place / kIndex));
    CacheEntry entry{.card = index.at("card"), .ending = {index.at("has_failed"), index.at("used_gpu")}};
    for (const auto& [path, state] : index.at("rests_on").items()) {
      if (state_of_input(path) != state.get<std::string>()) throw Error("It rests on a file that has changed.");
      entry.rests_on[path] = state;
    }
    fs::create_directories(folder / name);
    for (const auto& [path, state] : index.at("files").items()) {
      const std::string number = std::to_string(entry.files.size());
      if (type_of(path) != fs::file_type::not_found) throw Error("The user's own file wins.");
      // A run that wrote to it, or a user who edited it in a scratch folder, has changed this link too.
      if (state_of(place / number) != state.get<std::string>()) throw Error("It has been changed.");
      fs::path& link = entry.files[path];
      if (!state.get_ref<const std::string&>().empty())
        fs::create_hard_link(place / number, link = folder / name / number);
    }
    return entry;
  } catch (const std::exception&) {
    remove_tree(place);
    return std::nullopt;
  }
}

void Cache::put(const std::string& name, const CacheEntry& entry) {
  const fs::path place = entries_ / name;
  remove_tree(place);
  if (limit_bytes_ == 0) return;
  try {
    fs::create_directory(place);
    std::map<std::string, std::string> files;
    for (const auto& [path, source] : entry.files) files[path] = source;
    std::size_t number = 0;
    for (auto& [path, source] : files) {
      const fs::path link = place / std::to_string(number++);
      if (!source.empty()) fs::create_hard_link(source, link);
      source = state_of(link);
    }
    const std::map<std::string, std::string> rests_on(entry.rests_on.begin(), entry.rests_on.end());
    // Last, so that an entry which was cut short has none.
    std::ofstream index(place / kIndex, std::ios::binary);
    nlohmann::json::to_cbor({{"files", files},
                             {"rests_on", rests_on},
                             {"card", entry.card},
                             {"has_failed", entry.ending.has_failed},
                             {"used_gpu", entry.ending.used_gpu}},
                            index);
    if (!index.flush() || bytes_on_disk(place) > limit_bytes_) throw Error("There is no room for it.");
  } catch (const std::exception&) {
    remove_tree(place);
  }
}

void Cache::touch(const std::string& name) { ::utimensat(AT_FDCWD, (entries_ / name).c_str(), nullptr, 0); }

std::vector<fs::path> Cache::parts() const {
  std::vector<fs::path> all = entries_of(entries_);
  std::ranges::copy(entries_of(own_ / "compiled"), std::back_inserter(all));
  all.push_back(own_ / "bytecode");
  return all;
}

void Cache::trim() {
  std::multimap<fs::file_time_type, fs::path, std::greater<>> newest_first;
  std::error_code ignored;
  for (const fs::path& part : parts()) newest_first.emplace(fs::last_write_time(part, ignored), part);
  std::int64_t bytes = 0;
  for (const auto& [time, part] : newest_first) {
    bytes += bytes_on_disk(part);
    if (bytes > limit_bytes_) remove_tree(part);
  }
}

Cache::Size Cache::size() const {
  Size size{.limit_bytes = limit_bytes_};
  for (const fs::path& part : parts()) size.bytes += bytes_on_disk(part);
  return size;
}

void Cache::clear() {
  for (const fs::path& part : parts()) remove_tree(part);
  remove_old_runs(0);
}

}  // namespace dryfit::sandbox
