#include "base/files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>
#include <zlib.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "base/text.h"
#include "dryfit/error.h"
#include "dryfit/units.h"

namespace dryfit {
namespace {

namespace fs = std::filesystem;
using GzipFile = std::unique_ptr<gzFile_s, decltype(&gzclose)>;

constexpr std::uintmax_t kLargestFileBytes = 2 * kGiB;

std::string last_system_error() { return std::generic_category().message(errno); }

[[noreturn]] void fail(std::string_view action, const fs::path& path, std::string_view cause) {
  throw Error(fmt::format("Cannot {} {}: {}.", action, printable(path.string()), cause));
}

[[noreturn]] void refuse_overwrite(const fs::path& path) {
  fail("write", path, "it exists. Choose another name, or overwrite it with --force");
}

void write_through(const fs::path& scratch, const fs::path& path, std::string_view contents) {
  const int descriptor = ::open(scratch.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0666);
  if (descriptor < 0) fail("write", path, last_system_error());
  // zlib may write as it closes, so it gets a copy of the descriptor and the flush comes last.
  GzipFile file(gzdopen(::dup(descriptor), path.extension() == ".gz" ? "wb1" : "wbT"), gzclose);
  const bool written = file && gzfwrite(contents.data(), 1, contents.size(), file.get()) == contents.size() &&
                       gzclose(file.release()) == Z_OK && ::fsync(descriptor) == 0;
  const std::string cause = last_system_error();
  ::close(descriptor);
  if (!written) fail("write", path, cause);
}

void put_in_place(const fs::path& scratch, const fs::path& path, bool overwrite) {
  if (!overwrite) {
    if (::renameat2(AT_FDCWD, scratch.c_str(), AT_FDCWD, path.c_str(), RENAME_NOREPLACE) == 0) return;
    check_writable(path, overwrite);  // It has appeared since, or the file system lacks that flag, as NFS does.
  }
  if (::rename(scratch.c_str(), path.c_str()) != 0) fail("write", path, last_system_error());
}

}  // namespace

std::string read_file(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) fail("read", path, "it is a folder. Name a file");
  const GzipFile file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) fail("read", path, last_system_error());
  const auto check_size = [&](std::uintmax_t bytes) {
    if (bytes > kLargestFileBytes) fail("read", path, "it is larger than the limit of 2 GiB");
  };
  const std::uintmax_t stored_bytes = fs::is_regular_file(path, ignored) ? fs::file_size(path, ignored) : 0;
  check_size(stored_bytes);
  std::string contents;
  contents.reserve(stored_bytes);
  std::array<char, 64 * kKiB> chunk{};
  int status = Z_OK;
  for (int count = 1; count > 0 && status == Z_OK;) {
    count = gzread(file.get(), chunk.data(), chunk.size());
    gzerror(file.get(), &status);  // After each read: from zlib 1.3.2 on, the next one forgets that the file was cut.
    check_size(contents.size() + std::max(count, 0));
    contents.append(chunk.data(), std::max(count, 0));
  }
  if (status == Z_ERRNO) fail("read", path, last_system_error());
  if (status != Z_OK) fail("read", path, "its compressed data is cut short or damaged. Copy it again");
  return contents;
}

std::string read_text_file(const fs::path& path) {
  constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";
  std::string text = read_file(path);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    fail("read", path, "it is UTF-16. Save it as UTF-8");
  if (text.starts_with(kUtf8Mark)) text.erase(0, kUtf8Mark.size());
  return text;
}

std::string gzipped(std::string_view contents) {
  constexpr int kGzipWindow = 16 + MAX_WBITS;
  constexpr int kLevel = 4;
  z_stream stream{};
  if (deflateInit2(&stream, kLevel, Z_DEFLATED, kGzipWindow, MAX_MEM_LEVEL, Z_DEFAULT_STRATEGY) != Z_OK) {
    throw std::bad_alloc();
  }
  const std::unique_ptr<z_stream, decltype(&deflateEnd)> open(&stream, deflateEnd);
  std::string packed(deflateBound(&stream, contents.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(contents.data()));
  stream.avail_in = static_cast<uInt>(contents.size());
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = static_cast<uInt>(packed.size());
  deflate(&stream, Z_FINISH);
  packed.resize(stream.total_out);
  return packed;
}

void check_writable(const fs::path& path, bool overwrite) {
  std::error_code ignored;
  if (path.filename().empty() || fs::is_directory(path, ignored)) fail("write", path, "it is a folder. Name a file");
  if (fs::exists(path, ignored) && !fs::is_regular_file(path, ignored)) fail("write", path, "it is not a regular file");
  if (!overwrite && fs::exists(fs::symlink_status(path, ignored))) refuse_overwrite(path);
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  if (!fs::is_directory(folder, ignored)) fail("write", path, "its folder does not exist. Create it first");
  if (::access(folder.c_str(), W_OK) != 0) fail("write", path, last_system_error());
}

void prepare_folder(const fs::path& folder, std::string_view contents) {
  std::error_code failure;
  fs::create_directories(folder, failure);
  if (!failure && ::access(folder.c_str(), W_OK) != 0) failure = {errno, std::generic_category()};
  if (failure) {
    throw Error(fmt::format("Cannot write {} in '{}': {}. Name another folder.", contents, printable(folder.string()),
                            failure.message()));
  }
}

void write_file(const fs::path& path, std::string_view contents, bool overwrite) {
  check_writable(path, overwrite);
  const fs::path scratch = fmt::format("{}.{}.partial", path.string(), ::getpid());
  try {
    write_through(scratch, path, contents);
    put_in_place(scratch, path, overwrite);
  } catch (...) {
    ::unlink(scratch.c_str());
    throw;
  }
}

}  // namespace dryfit
