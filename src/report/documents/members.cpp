#include "report/documents/members.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "core/analysis/members.h"
#include "core/timing/joined_clock.h"
#include "report/traces/playback.h"

namespace dryfit {
namespace {

constexpr double kLaneColumns = 1000;

/// Rows of [start, end, phase]. Kernels are merged across gaps too short to see, so the size is bounded.
Json lane_of(const Estimate& member, const RankTimes& times, const Clock::Span& shown) {
  const Recording& recording = *member.recording;
  const double column = (shown.end_seconds - shown.start_seconds) / kLaneColumns;
  struct Bar {
    double start, end;
    Phase phase;
  };
  std::vector<Bar> bars;
  Playback playback(member, times);
  for (std::size_t position = 0; position < recording.events.size(); ++position) {
    const Clock::Span span = playback.play_to(position + 1);
    const Event& event = recording.events[position];
    if (event.kind != EventKind::operation || event.device != recording.device) continue;
    if (recording.signatures[event.subject].work.kind == KernelKind::collective) continue;
    const double start = std::max(span.start_seconds, shown.start_seconds) - shown.start_seconds;
    const double end = std::min(span.end_seconds, shown.end_seconds) - shown.start_seconds;
    if (end <= start) continue;
    const Phase phase = event.phase == Phase::recompute ? Phase::backward : event.phase;
    if (bars.empty() || start - bars.back().end > column ||
        (phase != bars.back().phase && end - bars.back().start > column)) {
      bars.push_back({start, end, phase});
    }
    bars.back().end = std::max(bars.back().end, end);
  }
  Json rows = Json::array();
  for (const Bar& bar : bars) rows.push_back({bar.start, bar.end, to_string(bar.phase)});
  return rows;
}

std::vector<MemberSummary> summaries_of(const Estimate& estimate, bool of_members) {
  std::vector<MemberSummary> summaries;
  for (const Estimate& each : of_members && !estimate.members.empty() ? estimate.members : std::span(&estimate, 1)) {
    const Recording& recording = *each.recording;
    summaries.push_back({.rank = recording.job.rank,
                         .alike_ranks = recording.alike_ranks,
                         .device = recording.job.local_rank() + recording.device,
                         .verdict = std::string(verdict_of(each)),
                         .peak_allocated_bytes = each.memory.peak_allocated_bytes,
                         .peak_reserved_bytes = each.memory.peak_reserved_bytes,
                         .spare_bytes = each.memory.spare_bytes,
                         .at_peak_bytes = each.memory.at_peak_bytes,
                         .bubble_seconds = each.time ? std::optional(each.time->bubble_seconds) : std::nullopt});
  }
  return summaries;
}

}  // namespace

std::vector<MemberSummary> ranks_of(const Estimate& estimate) {
  return summaries_of(estimate, estimate.recording->job.devices == 1);
}

std::vector<MemberSummary> devices_of(const Estimate& estimate) {
  return summaries_of(estimate, estimate.recording->job.devices > 1);
}

Section members_section(const Estimate& estimate) {
  const bool are_cards = estimate.recording->job.devices > 1;
  Sheet sheet{.columns = {{"name", are_cards ? "card" : "rank"},
                          {"verdict", "verdict"},
                          {"peak_allocated_bytes", "allocated", Unit::bytes},
                          {"peak_reserved_bytes", "reserved", Unit::bytes},
                          {"spare_bytes", "to spare", Unit::byte_change},
                          {"parameters_bytes", "parameters", Unit::bytes},
                          {"activations_bytes", "activations", Unit::bytes},
                          {"bubble_share", "bubble", Unit::share}},
              .ranked_by = "peak_reserved_bytes"};
  for (const Estimate& member : estimate.members) {
    const MemorySummary& memory = member.memory;
    const std::vector<std::int64_t>& alike = member.recording->alike_ranks;
    const std::string name = member_name(*member.recording);
    sheet.rows.push_back(
        {alike.empty() ? name : fmt::format("{}, {}", name, fmt::join(alike, ", ")),
         verdict_of(member) == "none" ? Json() : Json(verdict_of(member)), memory.peak_allocated_bytes,
         memory.peak_reserved_bytes, json_or_null(memory.spare_bytes), memory.at_peak_bytes.parameters,
         memory.at_peak_bytes.activations,
         member.time && !are_cards ? ratio_cell(member.time->bubble_seconds, member.time->step_seconds) : Json()});
  }
  Section section{.id = are_cards ? "devices" : "ranks", .title = are_cards ? "Cards" : "Ranks"};
  if (sheet.rows.empty()) return section;
  section.sheet = sheet.filled_columns();
  section.remarks = {fmt::format("The verdict and the other {} are those of {}.", are_cards ? "sizes" : "figures",
                                 member_name(*estimate.recording))};
  section.brief = {.titled = false};
  section.chart = bar_chart("peak_reserved_bytes");
  section.chart["most"] = sheet.rows.size();
  return section;
}

Section lanes_section(const Estimate& estimate) {
  Section section{.id = "lanes", .title = "One step, side by side", .shown = Shown::page};
  if (!has_joined_times(estimate) || !estimate.time || estimate.time->step_seconds <= 0) return section;
  const std::vector<const Recording*> members = members_of(*estimate.recording);
  const std::vector<RankTimes> times = join_ranks(members);
  const Clock::Span shown = span_of_step(times, common_step(members));
  Json lanes = Json::array();
  for (std::size_t index = 0; index < members.size(); ++index)
    lanes.push_back({member_name(*members[index]), lane_of(estimate.members[index], times[index], shown)});
  section.hint = "In a gap, that GPU computes nothing: it waits for another, or for the host.";
  section.chart = {{"kind", "lanes"}, {"seconds", shown.end_seconds - shown.start_seconds}, {"lanes", lanes}};
  return section;
}

}  // namespace dryfit
