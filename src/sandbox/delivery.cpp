#include "sandbox/delivery.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <thread>

namespace dryfit::launch {
namespace {

// dryfit/_libraries/hollow_safetensors.py starts the header of a file without weights with this.
constexpr std::string_view kHollowHeader = R"({"__metadata__":{"dryfit":"no weights")";
constexpr std::size_t kHeaderOffset = 8;

std::pair<ino_t, std::int64_t> version_of(const fs::path& file) {
  struct stat status{};
  ::lstat(file.c_str(), &status);
  return {status.st_ino, (status.st_ctim.tv_sec * std::nano::den) + status.st_ctim.tv_nsec};
}

/// Judged by contents, so that a copy under any name is known too.
bool is_hollow(const fs::path& file) {
  std::array<char, kHeaderOffset + kHollowHeader.size()> start{};
  if (type_of(file) == fs::file_type::regular) std::ifstream(file).read(start.data(), start.size());
  return std::string_view(start.data(), start.size()).ends_with(kHollowHeader);
}

/// The folder of Python packages or the Git database that a path lies in, which new files alone would corrupt.
fs::path indivisible_folder_of(const fs::path& path) {
  fs::path folder;
  for (const fs::path& name : path) {
    folder /= name;
    if (name == "site-packages" || name == "dist-packages" || name == ".git") return folder;
  }
  return {};
}

bool is_bytecode(const fs::path& path) { return path.parent_path().filename() == "__pycache__"; }

/// Makes the folders above `path`. It passes through no link: the command has put a folder in the place of any there.
bool make_parents(const fs::path& path, const fs::path& source) {
  const fs::path parent = path.parent_path();
  if (parent == path) return true;
  if (!make_parents(parent, source.parent_path())) return false;
  std::error_code ignored;
  if (type_of(parent) == fs::file_type::not_found) fs::create_directory(parent, source.parent_path(), ignored);
  return type_of(parent) == fs::file_type::directory;
}

bool rename_unless_taken(const fs::path& from, const fs::path& to) {
  if (::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0) return true;
  // NFS lacks that flag, but a link never replaces a file either.
  return errno == EINVAL && ::link(from.c_str(), to.c_str()) == 0 && ::unlink(from.c_str()) == 0;
}

bool put_in_place(const fs::path& source, const fs::path& path, const Scratch& scratch) {
  if (!make_parents(path, source)) return false;
  // A file with a second name may share it with one that is not delivered.
  struct stat status{};
  const bool may_move =
      is_within(source, scratch.sandbox()) && ::lstat(source.c_str(), &status) == 0 && status.st_nlink == 1;
  if (may_move && rename_unless_taken(source, path)) return true;
  const fs::path partial = path.parent_path() / fmt::format(".dryfit-{}-partial", ::getpid());
  std::error_code error;
  fs::copy(source, partial, fs::copy_options::copy_symlinks, error);
  if (error == std::errc::file_exists) return false;
  if (!error && type_of(source) == fs::file_type::regular)
    fs::last_write_time(partial, fs::last_write_time(source, error), error);
  if (!error && rename_unless_taken(partial, path)) return true;
  fs::remove(partial, error);
  return false;
}

void keep_in_scratch(const fs::path& source, const fs::path& path, const Scratch& scratch) {
  if (!is_within(source, scratch.sandbox()) || is_bytecode(path)) return;
  const fs::path kept = scratch.kept() / path.relative_path();
  std::error_code ignored;
  fs::create_directories(kept.parent_path(), ignored);
  fs::rename(source, kept, ignored);
}

/// A link is delivered only after what it points to, so that none points at a file which was held back.
bool can_follow(const fs::path& source, const fs::path& path) {
  std::error_code ignored;
  if (type_of(source) != fs::file_type::symlink) return true;
  const fs::path target = path.parent_path() / fs::read_symlink(source, ignored);
  return fs::exists(target, ignored) || fs::exists(target.lexically_normal(), ignored);
}

}  // namespace

std::int64_t file_system_time(const Scratch& scratch) {
  const fs::path file = scratch.exchange() / "clock";
  const Descriptor clock(checked(::open(file.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), file.string()));
  const auto now = [&] {
    checked(::futimens(clock.number(), nullptr), file.string());
    return version_of(file).second;
  };
  for (const std::int64_t first = now();;) {
    if (const std::int64_t time = now(); time != first) return time;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

Finished finished_at(const Moment& moment, const Changes& changes) {
  Finished finished;
  for (const auto& [path, source] : changes.created) {
    const auto version = version_of(source);
    if (version.second < moment.time && !moment.files_being_written.contains(version.first)) finished[path] = version;
  }
  return finished;
}

FileOutcome deliver(const Changes& changes, const Finished& finished, const Scratch& scratch) {
  FileOutcome outcome;
  std::set<fs::path> half_changed;
  for (const auto& [path, source] : changes.spared) {
    if (!is_bytecode(path)) half_changed.insert(indivisible_folder_of(path));
  }
  half_changed.erase(fs::path());
  // All are judged first, since moving a file changes the version of its other names.
  std::map<fs::path, fs::path> waiting = changes.created;
  std::erase_if(waiting, [&](const auto& file) {
    const auto& [path, source] = file;
    const auto found = finished.find(path);
    return found == finished.end() || found->second != version_of(source) || is_hollow(source) ||
           half_changed.contains(indivisible_folder_of(path));
  });
  std::set<fs::path> delivered;
  const auto try_to_deliver = [&](const auto& file) {
    const auto& [path, source] = file;
    return can_follow(source, path) && put_in_place(source, path, scratch) && delivered.insert(path).second;
  };
  while (std::erase_if(waiting, try_to_deliver) > 0) continue;

  const auto list = [](std::vector<std::string>& paths, const fs::path& path) {
    if (!is_bytecode(path)) paths.push_back(path);
  };
  for (const auto& [path, source] : changes.created) {
    list(delivered.contains(path) ? outcome.delivered : outcome.held_back, path);
    if (!delivered.contains(path)) keep_in_scratch(source, path, scratch);
  }
  for (const auto& [path, source] : changes.spared) {
    list(outcome.spared, path);
    keep_in_scratch(source, path, scratch);
  }
  if (type_of(scratch.kept()) == fs::file_type::directory) outcome.scratch_folder = scratch.kept();
  return outcome;
}

}  // namespace dryfit::launch
