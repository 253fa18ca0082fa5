// Starts the tree that preload/contract.h describes.

#include "sandbox/forms.h"
#include "sandbox/preload/contract.h"

namespace dryfit::sandbox {
namespace {

constexpr fs::perms kPassage = fs::perms::owner_all | fs::perms::sticky_bit;

void make_full(const fs::path& real, const fs::path& mirror) {
  if (fs::status(mirror).permissions() != kPassage) return;
  std::error_code ignored;
  for (const fs::path& entry : entries_of(real))
    fs::create_symlink(std::string(preload::kPointerPrefix) + entry.string(), mirror / entry.filename(), ignored);
  fs::permissions(mirror, (fs::status(real).permissions() & fs::perms::all) | fs::perms::owner_all);
}

}  // namespace

void make_shadow_tree(const Scratch& scratch, const Offered& offered) {
  fs::create_directories(shadow_tree(scratch));
  fs::permissions(shadow_tree(scratch), kPassage);
  for (const auto& [path, source] : offered) {
    fs::path real = "/";
    fs::path mirror = shadow_tree(scratch);
    for (const fs::path& name : path.relative_path()) {
      const bool is_new = type_of(real / name) == fs::file_type::not_found;
      if (is_new) make_full(real, mirror);
      real /= name;
      mirror /= name;
      if (real == path && !source.empty()) {
        fs::remove(mirror);  // A pointer to an empty folder.
        fs::create_hard_link(source, mirror);
      } else if (type_of(mirror) != fs::file_type::directory) {
        fs::remove(mirror);  // A pointer.
        fs::create_directory(mirror);
        if (!is_new) fs::permissions(mirror, kPassage);
      }
    }
  }
}

}  // namespace dryfit::sandbox
