#include "device/experiments/trial.h"

#include <c10/core/GradMode.h>
#include <c10/util/hash.h>

#include <cstdlib>
#include <span>

#include "device/session.h"

namespace dryfit::experiments {
namespace {

// About two steps of a model of 32 layers.
constexpr std::int64_t kMostOperations = 20'000;
// Small steps cost next to nothing, so a trial goes on for some more, or to a short script's end.
constexpr std::int64_t kCheapOperations = 2'000;
constexpr std::size_t kMostCheapSteps = 12;
// A loop that evaluates or generates has no steps, and its rounds are alike.
constexpr std::int64_t kOperationsWithoutGradients = 4'000;

// The tables of two trials are filled in different orders, so their positions cannot be compared.
std::uint64_t site_of(const Recording& recording, const Event& event) {
  const Index operation = recording.allocations[event.subject].operation;
  return c10::get_hash(recording.source_text(event.source), operation == kNone ? "" : recording.names[operation]);
}

}  // namespace

Trial TrialLog::trial() const {
  Trial trial{ending, has_read, steps, operations, peak_bytes, operations_at_peak};
  for (const Site& site : std::span(sites).first(site_count)) trial.requests[site.key] = site.requests;
  return trial;
}

TrialWatch::TrialWatch(TrialLog& log)
    : log_(log),
      first_event_(device::recorder().recording().events.size()),
      next_event_(first_event_),
      first_steps_(device::recorder().recording().steps.size()) {
  for (device::Device& card : device::session().devices())
    allocated_bytes_.push_back(card.allocator().stats().allocated_bytes.all.current);
  log_.peak_bytes = std::ranges::max(allocated_bytes_);
  if (first_steps_ > 0) events_before_ = first_event_ - device::recorder().recording().steps.back().end;
}

void TrialWatch::note_read() {
  catch_up();
  const std::size_t steps = device::recorder().recording().steps.size();
  if (!std::exchange(log_.has_read, true)) {
    if (log_.operations > 0) events_before_.reset();  // The fork was made ahead of the read.
    first_steps_ = steps;
    log_.operations = 0;
  }
  // The loop has come round. Its first round lacks the optimizer's state, so that one is not enough.
  if (first_steps_ > 0 && steps > first_steps_) note_enough();
  if (!c10::GradMode::is_enabled() && log_.operations > kOperationsWithoutGradients) end(Ending::work_limit);
}

void TrialWatch::catch_up() {
  log_events();
  const Recording& recording = device::recorder().recording();
  if (recording.out_of_memory && recording.out_of_memory->event >= first_event_) end(Ending::ran_out);
  // A read just after an update, as of a logged loss, leaves no rest of a step.
  const bool began_with_step = events_before_ && 10 * *events_before_ < next_event_ - first_event_;
  if (log_.has_read && recording.steps.size() >= first_steps_ + (began_with_step ? 1 : 2)) note_enough();
  if (log_.operations > kMostOperations) end(Ending::work_limit);
}

void TrialWatch::note_enough() {
  log_.ending = Ending::complete;
  if (log_.operations > kCheapOperations ||
      device::recorder().recording().steps.size() >= first_steps_ + kMostCheapSteps)
    end(Ending::complete);
}

void TrialWatch::end(Ending ending) {
  log_events();
  if (log_.ending == Ending::complete) ending = Ending::complete;
  const std::optional<OutOfMemory>& failure = device::recorder().recording().out_of_memory;
  log_.ending = failure && failure->event >= first_event_ ? Ending::ran_out : ending;
  std::_Exit(0);
}

void TrialWatch::log_events() {
  const Recording& recording = device::recorder().recording();
  log_.steps = recording.steps.size();
  for (; next_event_ < recording.events.size(); ++next_event_) {
    const Event& event = recording.events[next_event_];
    if (event.kind == EventKind::operation) ++log_.operations;
    if (event.kind != EventKind::allocate && event.kind != EventKind::free) continue;
    const Allocation& allocation = recording.allocations[event.subject];
    std::int64_t& allocated = allocated_bytes_.at(allocation.device);
    allocated += event.kind == EventKind::free ? -allocation.block_bytes : allocation.block_bytes;
    if (allocated > log_.peak_bytes)
      std::tie(log_.peak_bytes, log_.operations_at_peak) = std::pair(allocated, log_.operations);
    if (event.kind == EventKind::free || rows_.size() == TrialLog::kMostSites) continue;
    const std::uint64_t key = site_of(recording, event);
    TrialLog::Site& site = log_.sites.at(rows_.try_emplace(key, rows_.size()).first->second);
    const auto [count, total_bytes, largest_bytes] = site.requests;
    site = {key,
            {count + 1, total_bytes + allocation.requested_bytes, std::max(largest_bytes, allocation.requested_bytes)}};
    log_.site_count = rows_.size();
  }
}

}  // namespace dryfit::experiments
