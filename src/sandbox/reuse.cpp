#include "sandbox/reuse.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <fstream>

namespace dryfit::sandbox {
namespace {

/// One repository, file or data set in a library's cache.
struct Unit {
  fs::path path;
  bool is_download = false;  ///< Its files get their names only once they are whole.
};

fs::path folder_from(const char* variable, const fs::path& otherwise) {
  const char* const given = std::getenv(variable);
  std::error_code ignored;
  return fs::weakly_canonical(given != nullptr && given[0] != '\0' ? fs::absolute(given) : otherwise, ignored);
}

std::vector<Unit> library_caches() {
  const fs::path caches = folder_from("XDG_CACHE_HOME", folder_from("HOME", "/") / ".cache");
  const fs::path hugging_face = folder_from("HF_HOME", caches / "huggingface");
  return {{folder_from("HF_HUB_CACHE", hugging_face / "hub"), true},
          {folder_from("HF_DATASETS_CACHE", hugging_face / "datasets"), false},
          {folder_from("TORCH_HOME", caches / "torch") / "hub/checkpoints", false}};
}

std::optional<Unit> unit_of(const fs::path& path, const std::vector<Unit>& caches) {
  for (const Unit& cache : caches) {
    if (path != cache.path && is_within(path, cache.path))
      return Unit{cache.path / *path.lexically_relative(cache.path).begin(), cache.is_download};
  }
  return std::nullopt;
}

/// Locks, and downloads that are under way.
bool is_passing(const fs::path& path) {
  return std::ranges::any_of(path, [](const fs::path& name) {
    return name.extension() == ".lock" || name.extension() == ".incomplete" || name.extension() == ".partial" ||
           name == ".locks";
  });
}

/// It holds no data, so no later run needs it.
bool is_lock_or_bytecode(const fs::path& path, const fs::path& source) {
  std::error_code ignored;
  const bool is_empty_lock = path.extension() == ".lock" && fs::file_size(source, ignored) == 0;
  return is_empty_lock || path.filename() == "__pycache__" || path.parent_path().filename() == "__pycache__";
}

}  // namespace

bool is_in_library_cache(const fs::path& path) { return unit_of(path, library_caches()).has_value(); }

Reuse::Reuse(const Scratch& scratch, Identity identity, Offered made_up)
    : scratch_(scratch),
      identity_(std::move(identity)),
      own_name_(fmt::format("script-{:016x}", std::hash<std::string>()(identity_.command))),
      made_up_(std::move(made_up)) {
  Cache cache;
  const fs::path folder = scratch.exchange() / "offered";
  const std::vector<Unit> caches = library_caches();
  for (const std::string& name : cache.names(identity_.is_real_run ? "real-" : "dry-")) {
    const std::optional<CacheEntry> entry = cache.take(name, folder);
    if (entry && !entry->files.empty() && unit_of(entry->files.begin()->first, caches))
      offered_.insert(entry->files.begin(), entry->files.end());
  }
  if (!identity_.command.empty()) own_entry_ = cache.take(own_name_, folder);
  if (own_entry_ && !own_entry_->card.empty() && own_entry_->card != identity_.card) own_entry_.reset();
  if (own_entry_) offered_.insert(own_entry_->files.begin(), own_entry_->files.end());
  for (const auto& [path, source] : made_up_) {
    std::erase_if(offered_, [&top = path](const auto& each) { return is_within(each.first, top); });
    offered_[path] = source;
  }
  for (const auto& [path, source] : offered_) offered_states_[path] = state_of(source);
  std::ofstream(journal_file(scratch)).close();
}

bool Reuse::is_unchanged_offer(const fs::path& path, const fs::path& source) const {
  const auto state = offered_states_.find(path);
  return state != offered_states_.end() && state->second == state_of(source);
}

void Reuse::begin(Doubt doubt, const Changes& changes, const std::set<ino_t>& being_written) {
  Finished finished{.folders = changes.new_folders};
  for (const auto& [path, source] : changes.created) {
    struct stat status{};
    // A file outside the sandbox is one of the user's, under a new name.
    if (is_within(source, scratch_.sandbox()) && ::lstat(source.c_str(), &status) == 0 &&
        !being_written.contains(status.st_ino))
      finished.files[path] = state_of(source);
  }
  for (const auto& [path, source] : changes.spared) finished.changed.insert(path);
  std::error_code ignored;
  finished.time = fs::file_size(journal_file(scratch_), ignored);
  for (const Doubt each : {Doubt::card, Doubt::work, Doubt::values}) {
    if (each <= doubt) finished_.try_emplace(each, finished);
  }
}

void Reuse::note_error() {
  for (const Doubt each : {Doubt::card, Doubt::work, Doubt::values}) finished_.try_emplace(each);
}

bool Reuse::was_finished(Doubt doubt, const fs::path& path, const fs::path& source) const {
  return has_begun(doubt) && finished_.at(doubt).holds(path, source);
}

std::string Reuse::name_of_library_entry(const fs::path& unit) const {
  // A dry run's weights are hollow, so a real run must never get them.
  return fmt::format("{}-{:016x}", identity_.is_real_run ? "real" : "dry", std::hash<std::string>()(unit));
}

std::map<std::string, CacheEntry> Reuse::libraries_entries(const Changes& changes) const {
  const std::vector<Unit> caches = library_caches();
  std::map<std::string, CacheEntry> entries;
  std::set<std::string> grown;
  for (const auto& [path, source] : changes.created) {
    const std::optional<Unit> unit = unit_of(path, caches);
    if (!unit || is_passing(path) || made_up_.contains(path) || !is_within(source, scratch_.sandbox())) continue;
    const bool is_old = is_unchanged_offer(path, source);
    const bool is_whole =
        unit->is_download ? !path.filename().native().starts_with("tmp") : was_finished(Doubt::values, path, source);
    if (!is_old && !is_whole) continue;
    const std::string name = name_of_library_entry(unit->path);
    if (!is_old) grown.insert(name);
    entries[name].files[path] = source;
    // It may complete what the user has, and must not outlast that.
    const fs::path root = root_of(path);
    const fs::path base = is_within(unit->path, root) ? unit->path : root.parent_path();
    entries[name].rests_on[base] = state_of_input(base);
  }
  std::erase_if(entries, [&](const auto& entry) { return !grown.contains(entry.first); });
  return entries;
}

std::optional<CacheEntry> Reuse::scripts_entry(const Changes& changes, const Journal& journal) const {
  if (!journal.is_whole || !has_begun(Doubt::work)) return std::nullopt;
  const Finished& finished = finished_.at(Doubt::work);
  const std::vector<Unit> caches = library_caches();
  const auto is_scripts = [&](const fs::path& path, const fs::path& source) {
    const auto is_related = [&](const Unit& cache) {
      return is_within(path, cache.path) || is_within(cache.path, path);
    };
    return !is_lock_or_bytecode(path, source) && std::ranges::none_of(caches, is_related);
  };
  CacheEntry entry{.files = prepared_files(changes, finished, journal, is_scripts)};
  if (entry.files.empty()) return std::nullopt;
  const fs::path temporary = fs::temp_directory_path();
  const auto rest_on = [&](const fs::path& path) {
    if (path != temporary && !is_within(path, scratch_.own_folder())) entry.rests_on[path] = state_of_input(path);
  };
  for (const auto& [path, uses] : journal.files) {
    if (std::min(uses.first_read, uses.first_asked) < std::min(finished.time + 1, uses.first_written)) rest_on(path);
  }
  for (const auto& [path, time] : journal.through_links) {
    if (time <= finished.time) rest_on(path);
  }
  for (const auto& [path, source] : entry.files) {
    if (!source.empty() && !was_finished(Doubt::card, path, source)) entry.card = identity_.card;
  }
  return entry;
}

Reuse::Result Reuse::finish(const Changes& changes, RunEnd ending) {
  const Journal journal(journal_file(scratch_));
  const std::vector<Unit> caches = library_caches();
  Cache cache;
  Result result;
  bool was_overwritten = false;
  for (const auto& [path, source] : offered_) {
    const auto uses = journal.files.find(path);
    const std::optional<Unit> unit = unit_of(path, caches);
    if (source.empty() || made_up_.contains(path) || (unit && uses == journal.files.end())) continue;
    result.used.push_back(path);
    cache.touch(unit ? name_of_library_entry(unit->path) : own_name_);
    const auto now = changes.created.find(path);
    if (unit || (now != changes.created.end() && is_unchanged_offer(path, now->second))) continue;
    was_overwritten = true;
    result.was_misled |= uses != journal.files.end() &&
                         (uses->second.was_extended || uses->second.first_read < uses->second.first_written);
  }
  std::map<std::string, CacheEntry> entries = libraries_entries(changes);
  if (own_entry_) {
    const RunEnd& before = own_entry_->ending;
    const bool went_worse = (ending.has_failed && !before.has_failed) || (before.used_gpu && !ending.used_gpu);
    result.was_misled |= went_worse && !own_entry_->files.empty();
    // An entry without files keeps them from being stored again.
    if (result.was_misled) entries[own_name_] = {.rests_on = own_entry_->rests_on};
    if (was_overwritten && !result.was_misled) {
      CacheEntry& rest = entries[own_name_] = *own_entry_;
      std::erase_if(rest.files, [&](const auto& file) {
        return !file.second.empty() && journal.within(file.first).last_written > 0;
      });
    }
  } else if (auto entry = identity_.command.empty() ? std::nullopt : scripts_entry(changes, journal)) {
    entry->ending = ending;
    entries[own_name_] = std::move(*entry);
  }
  for (const auto& [name, entry] : entries) cache.put(name, entry);
  if (!entries.empty()) cache.trim();
  return result;
}

}  // namespace dryfit::sandbox
