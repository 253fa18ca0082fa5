#include "measure/profile/traces.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cctype>

#include "base/files.h"
#include "base/text.h"
#include "dryfit/error.h"

namespace dryfit::profiling {

void prepare_log_dir(const std::filesystem::path& folder) {
  std::error_code failure;
  std::filesystem::create_directories(folder, failure);
  if (!failure && ::access(folder.c_str(), W_OK) != 0) failure = {errno, std::generic_category()};
  if (failure) {
    throw Error(fmt::format("Cannot write traces in '{}': {}. Name another folder.", printable(folder.string()),
                            failure.message()));
  }
}

std::string write_trace(torch::autograd::profiler::ProfilerResult& result, const std::filesystem::path& folder,
                        std::string name) {
  constexpr std::size_t kLongestName = 80;
  name.erase(0, name.size() - std::min(name.size(), kLongestName));
  std::ranges::replace_if(name, [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '-'; }, '_');
  const std::string file = fmt::format("{}.{}.pt.trace.json", name, result.trace_start_ns());

  // Kineto copies the path into the trace without escaping it, so the user's folder is kept out of that.
  std::string scratch = std::filesystem::temp_directory_path() / "dryfit-XXXXXX";
  if (::mkdtemp(scratch.data()) == nullptr) throw Error("Cannot make a temporary folder for the trace. Check TMPDIR.");
  const auto clean_up = c10::make_scope_exit([&] {
    std::error_code ignored;
    std::filesystem::remove_all(scratch, ignored);
  });
  result.save(scratch + "/" + file);
  const std::filesystem::path path = folder / (file + ".gz");
  write_file(path, read_file(scratch + "/" + file), /*overwrite=*/false);
  return path;
}

}  // namespace dryfit::profiling
