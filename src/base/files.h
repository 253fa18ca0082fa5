#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace dryfit {

/// The whole file, gunzipped if it is gzipped. Failures name the file and the cause.
std::string read_file(const std::filesystem::path& path);

/// Like `read_file`, as UTF-8 with no byte-order mark.
std::string read_text_file(const std::filesystem::path& path);

/// `contents`, which must be under 4 GiB, in the gzip format.
std::string gzipped(std::string_view contents);

/// Fails as `write_file` would, so that a long job can find out before it starts.
void check_writable(const std::filesystem::path& path, bool overwrite);

/// Makes the folder, and fails now if `contents`, such as "traces", could not be written there.
void prepare_folder(const std::filesystem::path& folder, std::string_view contents);

/// Writes all of `contents` or nothing. A name that ends in ".gz" is gzipped.
void write_file(const std::filesystem::path& path, std::string_view contents, bool overwrite);

}  // namespace dryfit
