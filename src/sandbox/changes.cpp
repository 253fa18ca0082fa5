#include "sandbox/changes.h"

#include <sys/xattr.h>

#include "sandbox/preload/contract.h"

namespace dryfit::sandbox {
namespace {

using Type = fs::file_type;

class ChangeFinder {
 public:
  explicit ChangeFinder(Form form) : is_overlay_(form == Form::overlay) {}

  void add(const ChangedTree& layer) {
    is_skeleton_ = layer.is_skeleton;
    visit_folder(layer.changes, layer.real, /*is_earlier=*/true, /*is_complete=*/false);
  }

  Changes changes;

 private:
  /// Whether a folder lists all that the command sees there, so that what it lacks was deleted.
  [[nodiscard]] bool hides_real_entries(const fs::path& folder) const {
    char flag = 0;
    if (is_overlay_) return ::lgetxattr(folder.c_str(), "user.overlay.opaque", &flag, 1) == 1 && flag == 'y';
    std::error_code ignored;
    return (fs::status(folder, ignored).permissions() & fs::perms::sticky_bit) == fs::perms::none;
  }

  /// The user's file that a pointer in the shadow tree stands for; any other entry itself.
  [[nodiscard]] fs::path source_of(const fs::path& entry) const {
    std::error_code ignored;
    const std::string target = is_overlay_ ? "" : fs::read_symlink(entry, ignored).string();
    return target.starts_with(preload::kPointerPrefix) ? fs::path(target.substr(preload::kPointerPrefix.size()))
                                                       : entry;
  }

  void spare_all(const fs::path& real) {
    const Type type = type_of(real);
    if (type == Type::regular || type == Type::symlink) changes.spared[real];
    for (const fs::path& entry : type == Type::directory ? entries_of(real) : std::vector<fs::path>()) spare_all(entry);
  }

  /// `is_earlier` says that `real` is a true folder of the user's.
  void visit_folder(const fs::path& folder, const fs::path& real, bool is_earlier, bool is_complete) {
    is_complete = hides_real_entries(folder) || (is_complete && is_overlay_);
    for (const fs::path& entry : is_earlier&& is_complete ? entries_of(real) : std::vector<fs::path>()) {
      if (type_of(folder / entry.filename()) == Type::not_found) spare_all(entry);
    }
    for (const fs::path& entry : entries_of(folder)) {
      const fs::path place = real / entry.filename();
      const fs::path source = source_of(entry);
      if (source == place) continue;
      const Type type = type_of(source);
      const Type earlier = is_earlier ? type_of(place) : Type::not_found;
      if (type == Type::directory && source == entry) {
        if (earlier != Type::directory && earlier != Type::not_found) spare_all(place);
        if (earlier != Type::directory) changes.new_folders.insert(place);
        visit_folder(entry, place, earlier == Type::directory, is_complete);
      } else if (earlier == Type::not_found || !is_skeleton_) {
        // An overlay records a deletion as a device file.
        if (earlier != Type::not_found) spare_all(place);
        const bool is_new = earlier == Type::not_found || earlier == Type::directory;
        if (type == Type::regular || type == Type::symlink) (is_new ? changes.created : changes.spared)[place] = source;
      }
    }
  }

  bool is_overlay_;
  bool is_skeleton_ = false;
};

}  // namespace

Changes find_changes(const Scratch& scratch, Form form) {
  ChangeFinder finder(form);
  if (form == Form::overlay) {
    for (const ChangedTree& layer : overlay_changes(scratch)) finder.add(layer);
  } else {
    finder.add({.real = "/", .changes = shadow_tree(scratch)});
  }
  return std::move(finder.changes);
}

}  // namespace dryfit::sandbox
