// Builds a private root in which every writable file system lies under an overlay, and enters it. The new root starts
// empty, so whatever is not mounted in it cannot be reached at all.

#include <fcntl.h>
#include <fmt/format.h>
#include <mntent.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/xattr.h>

#include <array>
#include <memory>
#include <set>

#include "base/files.h"
#include "dryfit/error.h"
#include "sandbox/forms.h"

namespace dryfit::sandbox {
namespace {

fs::path new_root(const Scratch& scratch) { return scratch.sandbox() / "root"; }

bool is_kernels_own(const fs::path& path) {
  return is_within(path, "/proc") || is_within(path, "/sys") || (is_within(path, "/dev") && path != "/dev/shm");
}

void write_text(const fs::path& file, const std::string& text) {
  const Descriptor out(checked(::open(file.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), file.string()));
  checked(::write(out.number(), text.data(), text.size()), file.string());
}

void enter_namespace() {
  if (::unshare(CLONE_NEWNS) != 0) {
    const uid_t user = ::geteuid();
    const gid_t group = ::getegid();
    // Only the user's own files can be copied in a namespace of theirs, and a shared project's are often its group's.
    struct stat folder{};
    if (::stat(".", &folder) == 0 && ::access(".", W_OK) == 0 && (folder.st_uid != user || folder.st_gid != group))
      throw Error("the current folder belongs to another user or group");
    checked(::unshare(CLONE_NEWUSER | CLONE_NEWNS), "making a namespace");
    write_text("/proc/self/setgroups", "deny");
    write_text("/proc/self/uid_map", fmt::format("{0} {0} 1", user));
    write_text("/proc/self/gid_map", fmt::format("{0} {0} 1", group));
  }
  // Without this, the mounts that follow could appear outside.
  checked(::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "making mounts private");
}

std::set<fs::path> mount_points() {
  const std::unique_ptr<FILE, int (*)(FILE*)> table(::setmntent("/proc/self/mounts", "r"), ::endmntent);
  checked(table ? 0 : -1, "reading the mounts");
  std::set<fs::path> points;
  while (const mntent* mount = ::getmntent(table.get())) {
    if (is_kernels_own(mount->mnt_dir)) continue;
    if (std::string_view(mount->mnt_type) == "autofs")
      throw Error(fmt::format("{} is mounted on demand", mount->mnt_dir));
    points.emplace(mount->mnt_dir);
  }
  return points;
}

/// The last folder on the way from `top` to `path` that is another user's or group's, or else `top`.
fs::path deepest_foreign_folder(fs::path path, const fs::path& top) {
  constexpr uid_t kUnmapped = 65534;  // What a user namespace shows for everyone else.
  for (struct stat status{}; path != top; path = path.parent_path()) {
    const bool is_folder = ::lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
    if (is_folder && (status.st_uid == kUnmapped || status.st_gid == kUnmapped)) break;
  }
  return path;
}

class RootBuilder {
 public:
  RootBuilder(const Scratch& scratch, const Offered& offered, const std::vector<std::string>& texts)
      : scratch_(scratch), offered_(offered), likely_written_{current_, "/tmp", "/var/tmp", scratch.own_folder()} {
    for (const std::string& text : texts) {
      const fs::path value = text.substr(text.rfind('=') + 1);
      std::error_code ignored;
      if (value.is_absolute()) likely_written_.insert(fs::weakly_canonical(value, ignored));
    }
  }

  void build() {
    fs::create_directories(new_root(scratch_));
    checked(::setxattr(new_root(scratch_).c_str(), "user.dryfit", "", 0, 0), "giving the scratch folder attributes");
    fs::current_path(scratch_.sandbox());
    cover("/");
    for (const char* path : {"/proc", "/sys", "/dev"}) {
      if (fs::exists(path)) bind(path);
    }
    if (mounts_.contains("/dev/shm")) cover_shared_memory();
    bind(scratch_.own_folder(), /*with_mounts_inside=*/false);
    checked(::chroot(new_root(scratch_).c_str()), "entering the new root");
    fs::current_path(current_);
  }

 private:
  [[nodiscard]] fs::path inside(const fs::path& real) const { return new_root(scratch_) / real.relative_path(); }

  void bind(const fs::path& real, bool with_mounts_inside = true) const {
    checked(::mount(real.c_str(), inside(real).c_str(), nullptr, MS_BIND | (with_mounts_inside ? MS_REC : 0), nullptr),
            "mounting " + real.string());
  }

  void bind_read_only(const fs::path& real) const {
    bind(real);
    // This is struct mount_attr, whose header clashes with older C libraries. Its first field holds the flags to set.
    const std::array<std::uint64_t, 4> read_only{MS_RDONLY};
    constexpr unsigned kRecursive = 0x8000;
    checked(
        ::syscall(SYS_mount_setattr, AT_FDCWD, inside(real).c_str(), kRecursive, read_only.data(), sizeof read_only),
        "protecting " + real.string());
  }

  /// Its changes stay in memory, where NCCL can pin them.
  void cover_shared_memory() {
    fs::create_directory("memory");
    checked(::mount("tmpfs", "memory", "tmpfs", 0, "size=90%"), "making room for shared memory");
    if (!overlay("/dev/shm", "memory")) throw Error("/dev/shm cannot be overlaid");
  }

  void add_offered(const fs::path& real, const fs::path& changes) const {
    const std::vector<fs::path> others = mounts_under(real);
    for (const auto& [path, source] : offered_) {
      const auto holds_it = [&path](const fs::path& folder) { return is_within(path, folder); };
      if (!holds_it(real) || std::ranges::any_of(others, holds_it)) continue;
      fs::path below;
      for (const fs::path& name : (source.empty() ? path : path.parent_path()).lexically_relative(real)) {
        below /= name;
        if (type_of(changes / below) == fs::file_type::not_found) copy_folder(real / below, changes / below);
      }
      if (!source.empty()) fs::create_hard_link(source, changes / below / path.filename());
    }
  }

  bool overlay(const fs::path& real, const fs::path& place = "layers") {
    const fs::path layer = place / std::to_string(++layers_);
    fs::create_directories(layer / "work");
    copy_folder(real, layer / "changes");
    // The overlay could not copy another user's folder itself.
    for (const fs::path& busy : likely_written_) {
      if (!is_within(busy, real)) continue;
      fs::path below;
      for (const fs::path& name : deepest_foreign_folder(busy, real).lexically_relative(real)) {
        below /= name;
        copy_folder(real / below, layer / "changes" / below);
      }
    }
    if (place == "layers") add_offered(real, layer / "changes");
    // Through a descriptor and relative paths, since the options cannot hold every character.
    const Descriptor lower(::open(real.c_str(), O_PATH | O_CLOEXEC));
    const std::string options =
        fmt::format("lowerdir=/proc/self/fd/{0},upperdir={1}/changes,workdir={1}/work,userxattr,volatile",
                    lower.number(), layer.string());
    if (::mount("overlay", inside(real).c_str(), "overlay", 0, options.c_str()) != 0) return false;
    write_text(layer / "real", real);
    return true;
  }

  static void copy_folder(const fs::path& real, const fs::path& copy) {
    fs::create_directory(copy);
    std::error_code ignored;
    const fs::file_status status = fs::status(real, ignored);
    if (fs::exists(status)) fs::permissions(copy, status.permissions() | fs::perms::owner_all, ignored);
  }

  /// The mounts under a folder that are under no other of them.
  [[nodiscard]] std::vector<fs::path> mounts_under(const fs::path& folder) const {
    std::vector<fs::path> found;
    for (const fs::path& mount : mounts_) {
      if (mount != folder && is_within(mount, folder) && (found.empty() || !is_within(mount, found.back())))
        found.push_back(mount);
    }
    return found;
  }

  void cover(const fs::path& real) {
    const fs::file_type type = type_of(real);
    if (is_within(real, "/dev") || is_kernels_own(real) || type == fs::file_type::none ||
        type == fs::file_type::not_found)
      return;
    const std::vector<fs::path> below = mounts_under(real);
    struct statvfs system{};
    const bool is_read_only =
        below.empty() && ::statvfs(real.c_str(), &system) == 0 && (system.f_flag & ST_RDONLY) != 0;
    if (type != fs::file_type::directory || is_read_only) {
      bind_read_only(real);
      return;
    }
    if (overlay(real)) {
      for (const fs::path& mount : below) cover(mount);
    } else if (real == current_ || (below.empty() && real != "/" && is_within(current_, real))) {
      throw Error("the current folder cannot be overlaid");
    } else if (real == "/" || (!below.empty() && is_in_skeleton(real))) {
      make_skeleton(real);
    } else {
      bind_read_only(real);
    }
  }

  [[nodiscard]] bool is_in_skeleton(const fs::path& real) const { return skeleton_.contains(real.parent_path()); }

  /// Without privileges, a folder with mounts under it cannot be overlaid. Each of its entries is covered instead.
  void make_skeleton(const fs::path& folder) {
    skeleton_.insert(folder);
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      const fs::file_type type = type_of(entry);
      if (type == fs::file_type::symlink) {
        fs::copy_symlink(entry, inside(entry));
        continue;
      }
      type == fs::file_type::directory ? void(fs::create_directory(inside(entry))) : write_text(inside(entry), "");
      cover(entry);
    }
    for (const auto& [path, source] : offered_) {
      if (path == folder || !is_within(path, folder) || source.empty() ||
          type_of(folder / *path.lexically_relative(folder).begin()) != fs::file_type::not_found)
        continue;
      fs::create_directories(inside(path).parent_path());
      fs::create_hard_link(source, inside(path));
    }
  }

  const Scratch& scratch_;
  const Offered& offered_;
  fs::path current_ = fs::current_path();
  std::set<fs::path> mounts_ = mount_points();
  std::set<fs::path> likely_written_;
  std::set<fs::path> skeleton_;
  int layers_ = 0;
};

}  // namespace

void enter_overlay(const Scratch& scratch, const Offered& offered, const std::vector<std::string>& texts) {
  enter_namespace();
  RootBuilder(scratch, offered, texts).build();
}

std::vector<ChangedTree> overlay_changes(const Scratch& scratch) {
  std::vector<ChangedTree> layers{{.real = "/", .changes = new_root(scratch), .is_skeleton = true}};
  for (const fs::path& layer : entries_of(scratch.sandbox() / "layers")) {
    if (fs::exists(layer / "real")) layers.push_back({read_file(layer / "real"), layer / "changes"});
  }
  return layers;
}

}  // namespace dryfit::sandbox
