#include "sandbox/scratch.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <chrono>
#include <cstdlib>

#include "dryfit/error.h"

namespace dryfit::sandbox {
namespace {

constexpr std::size_t kEarlierRunsKept = 3;
constexpr std::string_view kRunPrefix = "run-";

Descriptor open_lock(const fs::path& file) {
  return Descriptor(::open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
}

}  // namespace

void remove_old_runs(std::size_t runs_kept) {
  std::vector<fs::path> over = entries_of(own_folder() / "runs");
  std::erase_if(over, [](const fs::path& run) {
    return !run.filename().string().starts_with(kRunPrefix) || type_of(run) != fs::file_type::directory ||
           ::flock(open_lock(run / "lock").number(), LOCK_EX | LOCK_NB) != 0;
  });
  std::ranges::sort(over, std::greater());
  for (std::size_t index = runs_kept; index < over.size(); ++index) remove_tree(over[index]);
}

fs::path own_folder() {
  // A command may have changed its HOME, and its sandbox lets only the first folder be written.
  if (const char* const exchange = std::getenv(kExchangeVariable))
    return (fs::path(exchange) / "../../..").lexically_normal();
  const char* const cache = std::getenv("XDG_CACHE_HOME");
  const char* const home = std::getenv("HOME");
  const fs::path usual =
      cache != nullptr && cache[0] == '/' ? fs::path(cache) : fs::path(home == nullptr ? "/" : home) / ".cache";
  // Containers often have no home that can be written.
  for (const fs::path& own : {usual / "dryfit", fs::temp_directory_path() / fmt::format("dryfit-{}", ::geteuid())}) {
    std::error_code error;
    fs::create_directories(own / "runs", error);
    struct stat status{};
    if (!error && ::lstat((own / "runs").c_str(), &status) == 0 && status.st_uid == ::geteuid())
      return fs::canonical(own);
  }
  throw Error(
      fmt::format("Cannot make a scratch folder in {}. Set XDG_CACHE_HOME to a folder of yours.", usual.string()));
}

void remove_tree(const fs::path& path) {
  std::error_code ignored;
  if (type_of(path) == fs::file_type::directory) {
    fs::permissions(path, fs::perms::owner_all, ignored);
    for (const fs::path& entry : entries_of(path)) remove_tree(entry);
  }
  fs::remove(path, ignored);
}

Scratch::Scratch() {
  const fs::path runs = sandbox::own_folder() / "runs";
  remove_old_runs(kEarlierRunsKept);
  const auto now =
      std::chrono::duration_cast<std::chrono::milliseconds>(std::chrono::system_clock::now().time_since_epoch());
  std::string pattern = runs / fmt::format("{}{}-XXXXXX", kRunPrefix, now.count());
  if (::mkdtemp(pattern.data()) == nullptr) {
    throw Error(fmt::format("Cannot make a scratch folder in {}: {}. Make room there, or set XDG_CACHE_HOME.",
                            runs.string(), std::generic_category().message(errno)));
  }
  root_ = pattern;
  lock_ = open_lock(root_ / "lock");
  ::flock(lock_.number(), LOCK_EX);
  fs::create_directory(exchange());
}

Scratch::~Scratch() {
  for (const fs::path& part : {exchange(), sandbox()}) remove_tree(part);
  if (type_of(kept()) == fs::file_type::not_found) remove_tree(root_);
}

}  // namespace dryfit::sandbox
