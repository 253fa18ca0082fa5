#include <fmt/format.h>

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "dryfit/replay.h"
#include "dryfit/units.h"
#include "report/table.h"

namespace dryfit {
namespace {

std::string settings_name(const ReplayRun& run) { return run.allocator.empty() ? "the defaults" : run.allocator; }

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

std::string outcome(const ReplayRun& run) { return run.fits() ? "fits" : counted(run.failures(), "failure"); }

std::string recorded_text(const ReplayResult& result) {
  std::string text =
      fmt::format("The recorded run reserved {} at its peak. ", format_bytes(result.recorded.peak_bytes));
  text += result.reproduced ? "The model reproduces that, segment for segment."
                            : "The model does not reproduce that exactly.";
  if (result.out_of_memory.empty()) return text;
  const RecordedOutOfMemory& first = result.out_of_memory.front();
  const std::string when =
      result.out_of_memory.size() == 1 ? "once," : counted(std::ssize(result.out_of_memory), "time") + ", first";
  return text + fmt::format(" The GPU ran out of memory {} on a request for {} with {} reserved.", when,
                            format_bytes(first.requested_bytes), format_bytes(first.reserved_bytes));
}

std::string runs_table(const ReplayResult& result) {
  const bool limited = result.memory_bytes || !result.out_of_memory.empty();
  Table table("lrrrl");
  table.add({"settings", "peak reserved", "peak allocated", "overhead",
             !limited              ? ""
             : result.memory_bytes ? "within the limit"
                                   : "on that GPU"});
  for (const ReplayRun& run : result.runs) {
    std::string name = run.allocator.empty() ? "defaults" : run.allocator;
    if (run.recorded_settings) name += run.packed_start ? " (packed start)" : " (as recorded)";
    const auto reserved = static_cast<double>(run.reserved.peak_bytes);
    table.add({name, format_bytes(run.reserved.peak_bytes), format_bytes(run.peak_allocated_bytes),
               percent(reserved - static_cast<double>(run.peak_allocated_bytes), reserved),
               limited ? outcome(run) : ""});
  }
  return table.text("  ");
}

std::string no_setting_fits(const ReplayResult& result) {
  const ReplayRun& fewest = *std::ranges::min_element(result.runs, {}, &ReplayRun::failures);
  std::string text = "None of these settings avoids running out of memory, so hold less at once.";
  if (&fewest == result.runs.data() || fewest.recorded_settings) return text;
  return text + fmt::format(" The fewest requests fail with {}.", settings_name(fewest));
}

std::string verdict(const ReplayResult& result) {
  const ReplayRun& asked = result.runs.front();
  if (!result.better_run) {
    if (!asked.fits()) return no_setting_fits(result);
    if (result.out_of_memory.empty())
      return fmt::format("No other setting reserves clearly less than {}.", settings_name(asked));
    return fmt::format("With {}, what ran out of memory fits, and no other setting reserves clearly less.",
                       settings_name(asked));
  }
  const ReplayRun& better = result.runs[*result.better_run];
  const std::int64_t saved = asked.reserved.peak_bytes - better.reserved.peak_bytes;
  std::string text = fmt::format("With {} instead of {}, ", settings_name(better), settings_name(asked));
  text += !asked.fits()
              ? "memory would not have run out."
              : fmt::format("the peak would have been {} ({}) lower.", format_bytes(saved),
                            percent(static_cast<double>(saved), static_cast<double>(asked.reserved.peak_bytes)));
  if (result.gain_is_doubtful) {
    text +=
        " But the recorded settings gain about as much from a packed start. Record from the program's start to be "
        "sure.";
  }
  return text;
}

std::string next_step(const ReplayResult& result) {
  if (!result.better_run || result.gain_is_doubtful) return "";
  const std::string& settings = result.runs[*result.better_run].allocator;
  if (settings.empty()) return "Next: unset PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF\n";
  // The older name is the one that every version reads, and it wins where both are set.
  return fmt::format("Next: export PYTORCH_CUDA_ALLOC_CONF='{}'\n", settings);
}

Json run_json(const ReplayRun& run) {
  return {{"allocator", run.allocator},
          {"recorded_settings", run.recorded_settings},
          {"packed_start", run.packed_start},
          {"peak_reserved_bytes", run.reserved.peak_bytes},
          {"peak_allocated_bytes", run.peak_allocated_bytes},
          {"final_reserved_bytes", run.reserved.final_bytes},
          {"segments", run.reserved.segment_bytes.size()},
          {"fits", run.fits()},
          {"retries", run.retries},
          {"failed_requests", run.failed_requests},
          {"repeated_out_of_memory", run.repeated_out_of_memory}};
}

}  // namespace

std::string to_text(const ReplayResult& result) {
  std::string text = fmt::format("{}: {} on device {}, replayed in {} memory\n\n", printable(result.file),
                                 counted(result.allocations, "allocation"), result.device,
                                 result.memory_bytes ? format_bytes(*result.memory_bytes) + " of" : "unlimited");
  text += wrap("", recorded_text(result)) + "\n" + runs_table(result) + "\n" + wrap("", verdict(result));
  text += assumptions_text(result.assumptions);
  const std::string next = next_step(result);
  return next.empty() ? text : text + "\n" + next;
}

std::string to_json(const ReplayResult& result) {
  Json failures = Json::array();
  for (const RecordedOutOfMemory& failure : result.out_of_memory) {
    failures.push_back({{"requested_bytes", failure.requested_bytes},
                        {"reserved_bytes", failure.reserved_bytes},
                        {"capacity_bytes", failure.capacity_bytes}});
  }
  Json object = {{"schema", kJsonSchema},
                 {"file", result.file},
                 {"device", result.device},
                 {"allocations", result.allocations},
                 {"memory_bytes", json_or_null(result.memory_bytes)}};
  object.update(run_json(result.runs.front()));
  object["recorded"] = {{"peak_reserved_bytes", result.recorded.peak_bytes},
                        {"final_reserved_bytes", result.recorded.final_bytes},
                        {"segments", result.recorded.segment_bytes.size()},
                        {"reproduced", result.reproduced},
                        {"out_of_memory", failures}};
  Json& alternatives = object["alternatives"] = Json::array();
  for (auto run = result.runs.begin() + 1; run != result.runs.end(); ++run) alternatives.push_back(run_json(*run));
  object["better_allocator"] = result.better_run ? Json(result.runs[*result.better_run].allocator) : Json();
  object["gain_is_doubtful"] = result.gain_is_doubtful;
  object["assumptions"] = result.assumptions;
  return dump_json(object);
}

}  // namespace dryfit
