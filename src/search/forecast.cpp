#include "search/forecast.h"

#include <cmath>

#include "core/analysis/analysis.h"
#include "core/timing/clock.h"
#include "dryfit/units.h"

namespace dryfit {
namespace {

double ratio_of(std::int64_t part, std::int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

double doublings_between(std::int64_t one, std::int64_t other) { return std::abs(std::log2(ratio_of(one, other))); }

// Computing and communicating side by side take about as long as the longer of the two. Overlap is worst when they
// are equal.
double overlapped(double compute, double communication) {
  return std::cbrt(std::pow(compute, 3) + std::pow(communication, 3));
}

bool is_model_state(const Recording& recording, const Event& made) {
  const Allocation& allocation = recording.allocations[made.subject];
  const bool is_cast_weight =
      allocation.copy_of != kNone && recording.allocations[allocation.copy_of].category == Category::parameters;
  return allocation.category == Category::parameters || allocation.category == Category::gradients ||
         allocation.category == Category::optimizer || made.phase == Phase::optimizer || is_cast_weight;
}

}  // namespace

Forecast::Run::Run(Arrangement arrangement, const Trial& trial)
    : arrangement(std::move(arrangement)), trial(trial), step(*trial.estimate.recording) {
  const Recording& recording = *trial.estimate.recording;
  const MemorySummary& memory = trial.estimate.memory;
  bytes = memory.least_card_bytes.value_or(memory.needed_bytes) - find_gpu(trial.options.gpu).context_bytes;
  step.allocations = std::vector<Allocation>();
  step.events = std::vector<Event>();
  for (const Event& event : events_of(recording, recording.steady_step())) {
    if (event.kind == EventKind::operation || event.kind == EventKind::mark || event.kind == EventKind::wait ||
        event.kind == EventKind::synchronize)
      step.events.push_back(event);
  }
}

const Forecast::Times& Forecast::Run::times_on(const Gpu& gpu, std::int64_t gpus) {
  if (const auto known = times.find({gpu.name, gpus}); known != times.end()) return known->second;
  step.gpu = gpu;
  step.job.world_size = gpus;
  for (std::size_t index = 0; index < step.signatures.size(); ++index) {
    const Work& recorded = trial.estimate.recording->signatures[index].work;
    if (recorded.ranks <= 1) continue;
    Work& work = step.signatures[index].work;
    work.ranks = gpus;
    work.nodes = ceil_div(gpus, step.job.gpus_per_node);
    work.link_bytes = recorded.link_bytes * ratio_of(gpus - 1, gpus) / ratio_of(recorded.ranks - 1, recorded.ranks);
  }
  Clock clock(step, {});
  for (const Event& event : step.events) clock.advance(event);  // A long run finds the card warm, and the host ahead.
  Times played;
  const double share = ratio_of(1, trial.micro_batches);
  for (const Event& event : step.events) {
    const double before = clock.seconds();
    const Clock::Span span = clock.advance(event);
    if (event.phase == Phase::optimizer) {
      played.update += clock.seconds() - before;
    } else {
      played.passes += share * (clock.seconds() - before);
      if (event.kind == EventKind::operation && step.signatures[event.subject].work.ranks > 1)
        played.communication += share * span.work_seconds;
    }
  }
  return times[{gpu.name, gpus}] = played;
}

std::int64_t Forecast::Run::peak_with(std::int64_t shards) {
  const auto [entry, is_new] = peaks.try_emplace(shards, 0);
  if (!is_new) return entry->second;
  const Recording& recording = *trial.estimate.recording;
  std::vector<std::int64_t> sizes(recording.allocations.size());
  std::int64_t live = 0;
  for (const Event& event : recording.events) {
    if (event.kind == EventKind::allocate) {
      const std::int64_t whole = recording.allocations[event.subject].block_bytes;
      live += sizes[event.subject] = is_model_state(recording, event) ? whole / shards : whole;
      entry->second = std::max(entry->second, live);
    } else if (event.kind == EventKind::free) {
      live -= sizes[event.subject];
    }
  }
  return entry->second;
}

Forecast::Run* Forecast::run_alone(const Arrangement& arrangement) {
  const Arrangement single{.micro_batch = arrangement.micro_batch,
                           .accumulate = std::min(arrangement.accumulate, kMicroBatchesInSearch),
                           .checkpoint = arrangement.checkpoint};
  auto entry = alone_.find(single);
  if (entry == alone_.end()) {
    Options options = single.applied_to(options_);
    options.memory = "unlimited";
    options.steps = 2;
    entry = alone_.emplace(single, std::nullopt).first;
    try {
      entry->second.emplace(single, evaluator_.evaluate(options));
    } catch (const Error&) {
      if (!refusal_) refusal_ = std::current_exception();
    }
  }
  return entry->second ? &*entry->second : nullptr;
}

const Trial* Forecast::alone(const Arrangement& arrangement) {
  const Run* run = run_alone(arrangement);
  return run == nullptr ? nullptr : &run->trial;
}

void Forecast::learn(const Arrangement& arrangement, const Trial& trial) { learned_.emplace_front(arrangement, trial); }

bool Forecast::has_run(const Arrangement& arrangement) const {
  return arrangement.gpus == 1 || std::ranges::count(learned_, arrangement, &Run::arrangement) > 0;
}

// Checkpointing changes what a step does, and so counts for more than a size. The card only breaks ties.
Forecast::Run* Forecast::nearest(const Arrangement& arrangement, const std::string& gpu) {
  const auto distance = [&](const Run& run) {
    const Arrangement& other = run.arrangement;
    return std::pair(doublings_between(other.micro_batch, arrangement.micro_batch) +
                         (doublings_between(other.gpus, arrangement.gpus) / 2) +
                         (other.checkpoint == arrangement.checkpoint ? 0 : 3) +
                         ((other.accumulate > 1) == (arrangement.accumulate > 1) ? 0 : 1),
                     run.trial.estimate.recording->gpu.name != gpu);
  };
  Run* best = arrangement.gpus == 1 ? run_alone(arrangement) : nullptr;
  for (Run& run : learned_) {
    if (run.arrangement.parallel == arrangement.parallel && (best == nullptr || distance(run) <= distance(*best)))
      best = &run;
  }
  return best;
}

std::int64_t Forecast::ideal_bytes(const Arrangement& arrangement) {
  Run& run = *run_alone(arrangement);
  return arrangement.splits_tensors() ? run.peak_with(1) / arrangement.gpus : run.peak_with(arrangement.shards());
}

std::int64_t Forecast::state_bytes(const Arrangement& arrangement) {
  const CategoryBytes& bytes = alone(arrangement)->estimate.memory.at_peak_bytes;
  return (bytes.parameters + bytes.optimizer) / arrangement.shards();
}

// What FSDP adds, its gathered blocks, is the same at every size. What tensor parallelism leaves whole grows with it.
std::int64_t Forecast::bytes(const Arrangement& arrangement) {
  const std::int64_t ideal = ideal_bytes(arrangement);
  const Run* near = nearest(arrangement);
  if (near == nullptr) return ideal;
  const std::int64_t near_ideal = std::max<std::int64_t>(ideal_bytes(near->arrangement), 1);
  const std::int64_t added = near->bytes - near_ideal;
  if (!arrangement.splits_tensors()) return ideal + added;
  // What is left whole exceeds its ideal share by as much as all the other GPUs would have taken of it.
  const double growth = ratio_of(ideal * (arrangement.gpus - 1), near_ideal * (near->arrangement.gpus - 1));
  return ideal + std::llround(static_cast<double>(added) * growth);
}

double Forecast::ideal_seconds(const Gpu& gpu, const Arrangement& arrangement) {
  const Times& whole = run_alone(arrangement)->times_on(gpu, 1);
  return (whole.passes * ratio_of(arrangement.accumulate * arrangement.replicas(), arrangement.gpus)) +
         (whole.update * ratio_of(1, arrangement.shards()));
}

double Forecast::seconds(const Gpu& gpu, const Arrangement& arrangement) {
  Run* near = nearest(arrangement, gpu.name);
  if (near == nullptr) return ideal_seconds(gpu, arrangement);
  const Arrangement& other = near->arrangement;
  const Times& seen = near->times_on(gpu, arrangement.gpus);
  const double compute = run_alone(arrangement)->times_on(gpu, 1).passes;
  const double other_compute = run_alone(other)->times_on(gpu, 1).passes;
  if (other_compute <= 0) return ideal_seconds(gpu, arrangement);
  // Tensor parallelism sends activations and waits for them. The other kinds send weights, beside the computing.
  const double passes =
      arrangement.splits_tensors()
          ? (std::max(seen.passes - seen.communication, 0.0) * compute / other_compute *
             ratio_of(other.gpus, arrangement.gpus)) +
                (seen.communication * ratio_of(arrangement.micro_batch, other.micro_batch))
          : seen.passes * overlapped(compute, seen.communication) / overlapped(other_compute, seen.communication);
  return (passes * static_cast<double>(arrangement.accumulate)) +
         (seen.update * ratio_of(other.shards(), arrangement.shards()));
}

}  // namespace dryfit
