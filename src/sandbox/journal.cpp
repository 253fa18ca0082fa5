#include "sandbox/journal.h"

#include <fstream>
#include <set>

namespace dryfit::sandbox {

Journal::Journal(const fs::path& file) {
  using preload::Touch;
  std::ifstream records(file);
  is_whole = records.is_open();
  std::map<fs::path, fs::path> real_folders;
  std::set<fs::path> searched;
  Time now = 0;
  for (std::string record; std::getline(records, record, '\0');) {
    now += record.size() + 1;
    const auto touch = static_cast<Touch>(record[0]);
    if (touch == Touch::too_many) first_gap = std::min(first_gap, now);
    if (touch == Touch::too_many || record.size() < 2) continue;
    fs::path path = fs::path(record.substr(1)).lexically_normal();
    if (!path.has_filename()) path = path.parent_path();
    std::error_code ignored;
    const auto [folder, is_new] = real_folders.try_emplace(path.parent_path());
    if (is_new) folder->second = fs::weakly_canonical(path.parent_path(), ignored);
    const fs::path given = path;
    path = folder->second / path.filename();
    if (type_of(path) == fs::file_type::symlink && fs::exists(path, ignored)) path = fs::canonical(path, ignored);
    if (path.empty()) continue;
    if (touch == Touch::searched) searched.insert(path);
    if (touch == Touch::searched || (touch == Touch::read && searched.erase(path) > 0)) continue;
    Uses& uses = files[path];
    if (touch == Touch::asked) uses.first_asked = std::min(uses.first_asked, now);
    if (touch == Touch::read) uses.first_read = std::min(uses.first_read, uses.last_read = now);
    if (path != given) through_links.try_emplace(given, now);
    if (touch == Touch::written || touch == Touch::extended)
      uses.first_written = std::min(uses.first_written, uses.last_written = now);
    uses.was_extended |= touch == Touch::extended;
  }
}

Journal::Uses Journal::within(const fs::path& path) const {
  Uses all;
  for (auto each = files.lower_bound(path); each != files.end() && is_within(each->first, path); ++each) {
    const Uses& uses = each->second;
    all = {std::min(all.first_asked, uses.first_asked),   std::min(all.first_read, uses.first_read),
           std::max(all.last_read, uses.last_read),       std::min(all.first_written, uses.first_written),
           std::max(all.last_written, uses.last_written), all.was_extended || uses.was_extended};
  }
  return all;
}

}  // namespace dryfit::sandbox
