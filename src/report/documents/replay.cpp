#include <fmt/format.h>
#include <algorithm>
#include "dryfit/units.h"
#include "report/document.h"

namespace dryfit {
namespace {

std::string settings_name(const ReplayRun& run) { return run.allocator.empty() ? "the defaults" : run.allocator; }

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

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

Sheet settings_sheet(const ReplayResult& result) {
  const bool limited = result.memory_bytes || !result.out_of_memory.empty();
  Sheet sheet{{{"settings", "settings"},
               {"peak_reserved_bytes", "peak reserved", Unit::bytes},
               {"peak_allocated_bytes", "peak allocated", Unit::bytes},
               {"overhead", "overhead", Unit::share},
               {"outcome", result.memory_bytes ? "within the limit" : "on that GPU"}}};
  for (const ReplayRun& run : result.runs) {
    std::string name = run.allocator.empty() ? "defaults" : run.allocator;
    if (run.recorded_settings) name += run.packed_start ? " (packed start)" : " (as recorded)";
    const auto reserved = static_cast<double>(run.reserved.peak_bytes);
    const std::string outcome = run.fits() ? "fits" : counted(run.failures(), "failure");
    sheet.rows.push_back({name, run.reserved.peak_bytes, run.peak_allocated_bytes,
                          ratio_cell(reserved - static_cast<double>(run.peak_allocated_bytes), reserved),
                          limited ? Json(outcome) : Json()});
  }
  return sheet;
}

std::string no_setting_fits(const ReplayResult& result) {
  const ReplayRun& fewest = *std::ranges::min_element(result.runs, {}, &ReplayRun::failures);
  std::string text = "None of these settings avoids running out of memory, so hold less at once.";
  if (&fewest == result.runs.data() || fewest.recorded_settings) return text;
  return text + fmt::format(" The fewest requests fail with {}.", settings_name(fewest));
}

std::string advice(const ReplayResult& result) {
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
  if (settings.empty()) return "unset PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF";
  // The older name is the one that every version reads, and it wins where both are set.
  return fmt::format("export PYTORCH_CUDA_ALLOC_CONF='{}'", settings);
}

}  // namespace

Document document_of(const ReplayResult& result) {
  Document document{.title = result.file,
                    .subtitle = fmt::format(
                        "{} on device {}, replayed in {} memory", counted(result.allocations, "allocation"),
                        result.device, result.memory_bytes ? format_bytes(*result.memory_bytes) + " of" : "unlimited"),
                    .verdict = {advice(result), recorded_text(result)},
                    .csv = settings_sheet(result)};
  document.sections = {{.id = "settings",
                        .title = "By allocator settings",
                        .sheet = document.csv,
                        .brief = {.titled = false},
                        .chart = bar_chart("peak_reserved_bytes")},
                       list_section(result.assumptions)};
  if (const std::string command = next_step(result); !command.empty()) {
    document.sections.push_back(
        {.title = "What to do", .items = {{.code = {"Next: " + command}}}, .brief = {.titled = false}});
  }
  return document;
}

}  // namespace dryfit
