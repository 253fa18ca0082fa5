#include "measure/profile/traces.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <cctype>

#include "base/files.h"
#include "base/json.h"
#include "base/text.h"
#include "dryfit/error.h"
#include "dryfit/timeable.h"

namespace dryfit::profiling {
namespace {

const std::string& chrome_trace_of(RecordedCycle& cycle) {
  if (!cycle.chrome_trace.empty()) return cycle.chrome_trace;
  // Kineto copies the path into the trace without escaping it, so the user's folder is kept out of that.
  std::string scratch = std::filesystem::temp_directory_path() / "dryfit-XXXXXX";
  if (::mkdtemp(scratch.data()) == nullptr) throw Error("Cannot make a temporary folder for the trace. Check TMPDIR.");
  const auto clean_up = c10::make_scope_exit([&] {
    std::error_code ignored;
    std::filesystem::remove_all(scratch, ignored);
  });
  cycle.result->save(scratch + "/trace.json");
  return cycle.chrome_trace = read_file(scratch + "/trace.json");
}

}  // namespace

std::string write_trace(RecordedCycle& cycle, const std::filesystem::path& folder, std::string name) {
  constexpr std::size_t kLongestName = 80;
  name.erase(0, name.size() - std::min(name.size(), kLongestName));
  std::ranges::replace_if(name, [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '-'; }, '_');
  const std::filesystem::path path =
      folder / fmt::format("{}.{}.pt.trace.json.gz", name, cycle.result->trace_start_ns());
  write_file(path, chrome_trace_of(cycle), /*overwrite=*/false);
  return path;
}

}  // namespace dryfit::profiling

void dryfit::export_chrome_trace(const Profile& profile, const std::filesystem::path& path) {
  if (profile.cycles.empty()) {
    throw UsageError("A saved profile holds totals, not events. Take the profile again, or use the traces of log_dir.");
  }
  Json whole;
  for (const auto& cycle : profile.cycles) {
    Json trace = parse_json(profiling::chrome_trace_of(*cycle), "the profiler's trace");
    if (whole.is_null()) {
      whole = std::move(trace);
      continue;
    }
    for (Json& event : trace.at("traceEvents")) whole.at("traceEvents").push_back(std::move(event));
  }
  write_file(path, dump_json(whole, -1), /*overwrite=*/true);
}
