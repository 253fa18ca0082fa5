#include "dryfit/replay.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "core/replay/history.h"
#include "core/replay/player.h"
#include "dryfit/error.h"

namespace dryfit {
namespace {

using history::Action;
using history::Conditions;
using history::Event;
using history::History;

std::ptrdiff_t segments_in_common(const ReservedMemory& one, const ReservedMemory& other) {
  return std::ranges::mismatch(one.segment_bytes, other.segment_bytes).in1 - one.segment_bytes.begin();
}

// Recorded failures mean nothing in unlimited memory, so they are tried at the real capacity.
Conditions at_recorded_capacity(const History& history, Conditions conditions) {
  const auto roomiest = std::ranges::max(history.out_of_memory, {}, &RecordedOutOfMemory::capacity_bytes);
  conditions.limit_bytes = std::max(roomiest.capacity_bytes, history.reserved.peak_bytes);
  conditions.recorded_capacity = true;
  conditions.settings.per_process_memory_fraction = 1;
  return conditions;
}

void take_ties(AllocatorSettings& settings, const AllocatorSettings& from) {
  settings.ties_by_address = from.ties_by_address;
  settings.ties_by_block = from.ties_by_block;
}

// A history does not name its torch version, so it gets the rule for ties that explains it best.
bool reproduce(History& history, std::optional<std::int64_t> limit_bytes) {
  std::vector<Conditions> candidates = {{history.settings}};
  if (limit_bytes) candidates.push_back({history.settings, false, limit_bytes});
  if (!history.out_of_memory.empty()) candidates.push_back(at_recorded_capacity(history, {history.settings}));
  std::optional<std::tuple<bool, std::ptrdiff_t, std::int64_t>> best;
  for (Conditions& conditions : candidates) {
    for (const auto& [by_address, by_block] : {std::pair(false, false), {true, false}, {false, true}}) {
      conditions.settings.ties_by_address = by_address;
      conditions.settings.ties_by_block = by_block;
      const auto [run, misplaced_blocks] = play(history, conditions);
      const std::tuple likeness(run.reserved == history.reserved, segments_in_common(run.reserved, history.reserved),
                                -misplaced_blocks);
      if (best && likeness <= *best) continue;
      best = likeness;
      take_ties(history.settings, conditions.settings);
      if (std::get<0>(likeness) && misplaced_blocks == 0) return true;
    }
    if (best && std::get<0>(*best)) return true;
  }
  return false;
}

bool start_fits(const History& history, std::optional<std::int64_t> limit_bytes) {
  std::int64_t bytes = 0;
  for (const Segment& segment : history.start) bytes += segment.bytes;
  return !limit_bytes ||
         static_cast<double>(bytes) <= static_cast<double>(*limit_bytes) * history.settings.per_process_memory_fraction;
}

std::vector<Conditions> runs_to_make(const History& history, const AllocatorSettings& asked,
                                     std::optional<std::int64_t> limit_bytes) {
  std::vector<AllocatorSettings> choices = {asked, history.settings};
  for (const char* text : {"", "expandable_segments:True", "max_split_size_mb:512", "max_split_size_mb:128",
                           "roundup_power2_divisions:4"}) {
    choices.push_back(AllocatorSettings::parse(text));
    choices.back().per_process_memory_fraction = asked.per_process_memory_fraction;
  }
  const bool mid_run = !history.start.empty();
  std::vector<Conditions> runs;
  for (AllocatorSettings& settings : choices) {
    take_ties(settings, history.settings);
    if (std::ranges::count(runs, settings, &Conditions::settings) > 0) continue;
    const bool as_recorded = settings == history.settings && start_fits(history, limit_bytes);
    if (as_recorded) runs.push_back({settings, false});
    // A packed start lowers the peak under any settings, so the recorded settings get a packed run to compare with.
    if (mid_run || !as_recorded) runs.push_back({settings, mid_run});
  }
  return runs;
}

ReplayRun make_run(const History& history, Conditions conditions, std::optional<std::int64_t> limit_bytes) {
  conditions.limit_bytes = limit_bytes;
  ReplayRun run = play(history, conditions).run;
  run.recorded_settings = conditions.settings == history.settings;
  if (limit_bytes || history.out_of_memory.empty()) return run;
  const ReplayRun pressed = play(history, at_recorded_capacity(history, conditions)).run;
  run.retries = pressed.retries;
  run.failed_requests = pressed.failed_requests;
  run.repeated_out_of_memory = pressed.repeated_out_of_memory;
  return run;
}

// A saving within 2% is not worth changing a setting for.
bool clearly_better(const ReplayRun& run, const ReplayRun& than) {
  if (!than.fits() || !run.fits()) return run.fits();
  return run.reserved.peak_bytes < than.reserved.peak_bytes - than.reserved.peak_bytes / 50;
}

void judge(ReplayResult& result) {
  const std::vector<ReplayRun>& runs = result.runs;
  const auto is_control = [](const ReplayRun& run) { return run.recorded_settings && run.packed_start; };
  for (std::size_t index = 1; index < runs.size(); ++index) {
    if (is_control(runs[index]) || !clearly_better(runs[index], runs[0])) continue;
    if (!result.better_run || runs[index].reserved.peak_bytes < runs[*result.better_run].reserved.peak_bytes)
      result.better_run = index;
  }
  const auto control = std::ranges::find_if(runs, is_control);
  result.gain_is_doubtful = result.better_run && !runs[0].packed_start && control != runs.end() &&
                            !clearly_better(runs[*result.better_run], *control);
}

void add_assumptions(const History& history, const AllocatorSettings& asked, ReplayResult& result) {
  std::vector<std::string>& notes = result.assumptions;
  notes = history.assumptions;
  if (!result.reproduced) {
    notes.emplace_back(
        "Under the recorded settings the model does not arrive at the recorded segments, so its figures are "
        "approximate. "
        "Settings changed in mid-run, private pools, or releases under a limit that --memory does not give can cause "
        "that.");
  }
  if (!history.start.empty()) {
    notes.emplace_back(
        "The history begins mid-run. Under other settings, the blocks alive then are packed afresh, which hides "
        "earlier fragmentation.");
  }
  if (std::ranges::any_of(history.events, [&](const Event& event) {
        return event.releases() && !(event.forced && result.memory_bytes);
      })) {
    notes.emplace_back(result.memory_bytes
                           ? "The cache is emptied where the program seems to have called empty_cache()."
                           : "The cache is emptied wherever the real allocator released memory.");
  }
  if (!history.out_of_memory.empty()) {
    notes.emplace_back(
        "A request that failed is tried again and freed at once. What the program would have asked for next is "
        "unknown.");
  }
  if (result.memory_bytes) {
    notes.emplace_back("All of --memory is the allocator's: leave out the CUDA context and other processes.");
  } else if (asked.per_process_memory_fraction < 1) {
    notes.emplace_back("per_process_memory_fraction has no effect in unlimited memory. Give --memory.");
  }
  if (asked.garbage_collection_threshold > 0 && (!result.memory_bytes || asked.per_process_memory_fraction == 1)) {
    notes.emplace_back(
        "garbage_collection_threshold has no effect without --memory and a per_process_memory_fraction below 1.");
  }
}

ReplayResult replay_history(History history, const std::optional<AllocatorSettings>& settings,
                            std::optional<std::int64_t> limit_bytes) {
  ReplayResult result;
  result.device = history.device;
  result.allocations = std::ranges::count(history.events, Action::kAlloc, &Event::action);
  result.memory_bytes = limit_bytes;
  result.recorded = history.reserved;
  result.out_of_memory = history.out_of_memory;
  result.reproduced = reproduce(history, limit_bytes);
  const AllocatorSettings asked = settings.value_or(history.settings);
  for (const Conditions& conditions : runs_to_make(history, asked, limit_bytes))
    result.runs.push_back(make_run(history, conditions, limit_bytes));
  judge(result);
  add_assumptions(history, asked, result);
  return result;
}

}  // namespace

ReplayResult replay(const std::filesystem::path& file, const ReplayOptions& options) {
  if (options.memory_bytes && *options.memory_bytes <= 0) {
    throw UsageError(fmt::format("The memory limit cannot be {} bytes. Give a positive size, such as 24GiB.",
                                 *options.memory_bytes));
  }
  std::optional<AllocatorSettings> settings;
  if (options.allocator) settings = AllocatorSettings::parse(*options.allocator);
  History history = history::read_history(file, options.device);
  try {
    ReplayResult result = replay_history(std::move(history), settings, options.memory_bytes);
    result.file = file.string();
    return result;
  } catch (const Error& error) {
    const std::string_view cause = error.what();
    throw Error(
        fmt::format("Cannot replay {}: {}{}", printable(file.string()), cause, cause.ends_with('.') ? "" : "."));
  }
}

}  // namespace dryfit
