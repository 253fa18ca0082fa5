#include "sandbox/preload/place.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>

#include "sandbox/preload/contract.h"

namespace dryfit::preload {
namespace {

constexpr int kMostLinks = 40;  // As in the kernel.

// Copies, since a program may overwrite its environment to change its title.
constinit std::array<char, PATH_MAX> shadow_text{};
constinit std::array<char, PATH_MAX> own_folder_text{};
constinit std::string_view shadow;
constinit std::string_view own_folder;

std::string_view keep(std::string_view text, std::array<char, PATH_MAX>& copy) {
  return {copy.data(), text.copy(copy.data(), copy.size())};
}

[[gnu::constructor]] void read_folders() {
  own_folder = keep(starting_variable(kOwnFolderVariable), own_folder_text);
  shadow = keep(starting_variable(kShadowVariable), shadow_text);
}

/// Walks a path one name at a time, as the kernel would if the two trees were one.
class Walk {
 public:
  explicit Walk(Place& place) : place_(place) {}

  enum class Entry : std::uint8_t { plain, link, dead_end };

  Entry enter(std::string_view name, Path& link) {
    const bool parent_is_shadowed = place_.seen.size() == shadowed_size_;
    (place_.seen += "/") += name;
    place_.side = Side::real;
    place_.actual.assign(place_.seen.view());
    if (parent_is_shadowed) {
      Path mirror(shadow, place_.seen.view());
      const bool is_link = read_link(mirror.c_str(), link);
      const bool exists = is_link || errno == EINVAL;
      if (is_link && link.view().starts_with(kPointerPrefix)) {
        place_.actual.assign(link.view().substr(kPointerPrefix.size()));
      } else if (exists || (mirror.go_up(), !is_passage(mirror.c_str()))) {
        place_.side = Side::shadow;
        place_.actual.assign(shadow, place_.seen.view());
        shadowed_size_ = place_.seen.size();
        if (is_link) return Entry::link;
        return exists ? Entry::plain : Entry::dead_end;
      }
    }
    if (read_link(place_.actual.c_str(), link)) return Entry::link;
    // Only files keep their pointers when they are renamed, so nothing can lie under one that has moved.
    return errno == EINVAL && place_.actual.view() == place_.seen.view() ? Entry::plain : Entry::dead_end;
  }

  void go_up() {
    place_.seen.go_up();
    settle();
  }

  void go_to_root() {
    place_.seen.cut(0);
    settle();
  }

 private:
  void settle() {
    shadowed_size_ = std::min(shadowed_size_, place_.seen.size());
    place_.side = place_.seen.size() == shadowed_size_ ? Side::shadow : Side::real;
    place_.actual.assign(place_.side == Side::shadow ? shadow : "", place_.seen.view());
  }

  Place& place_;
  std::size_t shadowed_size_ = 0;  // This much of the path so far exists in the shadow tree.
};

}  // namespace

std::string_view starting_variable(std::string_view name) {
  // Not with getenv, which bash replaces.
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with(name) && (*entry)[name.size()] == '=') return text.substr(name.size() + 1);
  }
  return {};
}

std::string_view shadow_root() { return shadow; }

std::string_view without_shadow_root(std::string_view path) {
  if (shadow.empty() || !is_within(path, shadow)) return path;
  return path.size() == shadow.size() ? "/" : path.substr(shadow.size());
}

bool read_link(const char* path, Path& target) {
  const auto size = ::syscall(SYS_readlinkat, AT_FDCWD, path, target.buffer(), PATH_MAX);
  if (size >= 0) target.cut(static_cast<std::size_t>(size));
  return size >= 0;
}

bool real_status(const char* path, struct stat& status) {
  return ::syscall(SYS_newfstatat, AT_FDCWD, path, &status, AT_SYMLINK_NOFOLLOW) == 0;
}

bool path_of_descriptor(int descriptor, Path& path) {
  std::array<char, 32> link{"/proc/self/fd/"};
  std::to_chars(&link[std::strlen(link.data())], &link.back(), descriptor);
  return read_link(descriptor == AT_FDCWD ? "/proc/self/cwd" : link.data(), path) && path.view().starts_with('/');
}

bool make_absolute(int folder, const char* path, Path& absolute) {
  Path start;
  if (path[0] != '/' && !path_of_descriptor(folder, start)) return false;
  if (path[0] != '/') start += "/";
  start += path;
  absolute.assign(without_shadow_root(start.view()));
  return true;
}

bool is_passage(const char* shadow_path) {
  struct stat status{};
  return real_status(shadow_path, status) && S_ISDIR(status.st_mode) && (status.st_mode & S_ISVTX) != 0;
}

Place::Place(int folder, const char* path, bool follows_last_link) {
  Path remaining;
  if (!make_absolute(folder, path, remaining)) {
    actual.assign(path);  // The descriptor is no folder, and the kernel will say so.
    return;
  }
  Walk walk(*this);
  walk.go_to_root();
  Path link;
  int links = 0;
  for (std::string_view rest = remaining.view(); rest.find_first_not_of('/') != std::string_view::npos;) {
    rest.remove_prefix(rest.find_first_not_of('/'));
    const std::string_view name = rest.substr(0, rest.find('/'));
    rest.remove_prefix(name.size());
    if (name == "..") walk.go_up();
    if (name == "." || name == "..") continue;
    const Walk::Entry entry = walk.enter(name, link);
    const bool is_last = rest.find_first_not_of('/') == std::string_view::npos;
    // NCCL must be able to pin its shared memory, which it names at random and deletes itself.
    const bool is_exempt = seen.view() == "/proc" || seen.view() == "/sys" || seen.view() == own_folder ||
                           seen.view().starts_with("/dev/shm/nccl-");
    if (is_exempt || (entry == Walk::Entry::dead_end && !is_last)) {
      if (is_exempt) actual.assign(seen.view());
      actual += rest;
      side = Side::outside;
      return;
    }
    if (entry != Walk::Entry::link || (rest.empty() && !follows_last_link)) continue;
    if (++links > kMostLinks) {
      errno = ELOOP;
      found = false;
      return;
    }
    link.view().starts_with('/') ? walk.go_to_root() : walk.go_up();
    remaining.assign((link += rest).view());
    rest = remaining.view();
  }
}

}  // namespace dryfit::preload
