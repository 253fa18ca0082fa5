#include "sandbox/prepared.h"

#include "sandbox/cache.h"

namespace dryfit::sandbox {
namespace {

using Time = Journal::Time;

// A smaller folder that nothing reads is taken for a run's output, such as one that holds its arguments.
constexpr std::uintmax_t kSmallestUnreadFolderBytes = 1 << 20;

/// A new file or a new folder, with all that it holds.
struct Root {
  Offered files;
  Journal::Uses uses;
  bool is_whole = true;
  Time asked_for = Journal::kNever;  ///< When the script found one of them missing, and so made it.
  bool has_asked_file = false;
  bool is_read_back = false;
  std::uintmax_t bytes = 0;
};

std::map<fs::path, Root> roots_of(const Changes& changes, const Finished& finished, const Journal& journal,
                                  const std::function<bool(const fs::path&, const fs::path&)>& is_scripts) {
  std::map<fs::path, Root> roots;
  const auto add = [&](const fs::path& path, const fs::path& source, bool is_whole) {
    if (!is_scripts(path, source)) return;
    Root& root = roots[root_of(path)];
    const Journal::Uses uses = journal.of(path);
    root.files[path] = source;
    root.is_whole &= is_whole && !uses.was_extended;
    root.has_asked_file |= uses.first_asked < uses.first_written && !source.empty();
    if (uses.first_asked < uses.first_written) root.asked_for = std::min(root.asked_for, uses.first_asked);
    if (type_of(source) == fs::file_type::regular) root.bytes += fs::file_size(source);
  };
  for (const auto& [path, source] : changes.created) add(path, source, finished.holds(path, source));
  for (const fs::path& path : changes.new_folders) add(path, {}, finished.folders.contains(path));
  for (auto& [path, root] : roots) {
    root.uses = journal.within(path);
    root.is_read_back = root.uses.last_read > root.uses.first_written;
  }
  return roots;
}

}  // namespace

bool Finished::holds(const fs::path& path, const fs::path& source) const {
  return files.contains(path) && files.at(path) == state_of(source);
}

fs::path root_of(fs::path path) {
  while (type_of(path.parent_path()) == fs::file_type::not_found) path = path.parent_path();
  return path;
}

Offered prepared_files(const Changes& changes, const Finished& finished, const Journal& journal,
                       const std::function<bool(const fs::path&, const fs::path&)>& is_scripts) {
  // A later run would skip work whose results it then reads, if those are not kept.
  const auto is_lost = [&](const Journal::Uses& uses) {
    return uses.first_written <= finished.time && uses.last_read > uses.first_written;
  };
  if (journal.first_gap <= finished.time || is_lost(journal.within("/dev/shm"))) return {};
  Time end = Journal::kNever;  // What was written from here on may stand for something that is not kept.
  for (const fs::path& path : finished.changed) {
    const fs::path source = changes.spared.contains(path) ? changes.spared.at(path) : fs::path();
    if (!is_scripts(path, source)) continue;
    const Journal::Uses uses = journal.of(path);
    if (source.empty() || uses.last_read > 0 || uses.first_written == Journal::kNever) return {};
    end = std::min(end, uses.first_written);
  }
  std::map<fs::path, Root> roots = roots_of(changes, finished, journal, is_scripts);
  for (const auto& [path, root] : roots) {
    if (root.is_whole) continue;
    if (root.asked_for == Journal::kNever && is_lost(root.uses)) return {};
    if (root.is_read_back || root.asked_for != Journal::kNever) end = std::min(end, root.uses.first_written);
  }
  std::erase_if(roots, [&](const auto& each) {
    const auto& [path, root] = each;
    const bool is_needed = !changes.new_folders.contains(path) || root.is_read_back || root.has_asked_file ||
                           (root.asked_for != Journal::kNever && root.bytes >= kSmallestUnreadFolderBytes);
    return !root.is_whole || !is_needed || root.uses.last_written >= end;
  });
  Time first_asked = Journal::kNever;
  for (const auto& [path, root] : roots) first_asked = std::min(first_asked, root.asked_for);
  Offered files;
  for (const auto& [path, root] : roots) {
    if (root.uses.last_written > first_asked) files.insert(root.files.begin(), root.files.end());
  }
  const auto is_file = [](const auto& entry) { return !entry.second.empty(); };
  return std::ranges::any_of(files, is_file) ? files : Offered();
}

}  // namespace dryfit::sandbox
