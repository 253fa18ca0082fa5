#include "search/card_search.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "base/text.h"
#include "core/options/option_table.h"
#include "dryfit/units.h"
#include "search/planner.h"

namespace dryfit {
namespace {

// A smaller gain than these is lost in the time model's error, and is not worth a run, twice the GPUs or twice the
// batch.
constexpr double kGainWorthARun = 1.02;
constexpr double kGainWorthTwiceTheGpus = 1.02;
constexpr double kGainWorthTwiceTheBatch = 1.01;
constexpr std::int64_t kMostRunsOnACard = 10;
constexpr std::int64_t kLargestMicroBatch = 1 << 20;
constexpr std::int64_t kMostAccumulated = 1024;
constexpr double kSecondsInAnHour = 3600;

double hours_for(double samples, const Arrangement& arrangement, double step_seconds) {
  return std::ceil(samples / static_cast<double>(arrangement.batch())) * step_seconds / kSecondsInAnHour;
}

bool is_narrow(const Trial& trial) {
  return trial.estimate.memory.least_card_bytes.value_or(0) > trial.limit_bytes() - (trial.limit_bytes() / 20);
}

}  // namespace

CardSearch::CardSearch(CheapestTask& task, Forecast& forecast, const Price& price)
    : task_(task), forecast_(forecast), price_(price), gpu_(find_gpu(price.gpu)) {
  const std::string& memory = task.options.memory;
  room_bytes_ = (memory.empty() ? gpu_.memory_bytes : *parse_memory(memory)) - gpu_.context_bytes;
}

// Powers of two. A batch that is kept also offers its own halves, quarters and so on.
std::vector<std::int64_t> CardSearch::micro_batches() const {
  const std::int64_t whole = task_.search.keeps_batch ? task_.options.batch : kLargestMicroBatch;
  std::set<std::int64_t> sizes;
  for (std::int64_t power = 1; whole % power == 0; power *= 2) sizes.insert({power, whole / power});
  for (std::int64_t odd = 3; odd < 16; odd += 2) {
    if (whole % odd == 0) sizes.insert(odd);
  }
  return {sizes.begin(), sizes.end()};
}

std::vector<std::string> CardSearch::kinds() const {
  if (!task_.options.parallel.empty()) return {lower_case(trim(task_.options.parallel))};
  return {"", "ddp", "fsdp", "tp"};
}

// Batch norm can refuse a batch of one.
Arrangement CardSearch::smallest() {
  const std::vector<std::int64_t> sizes = micro_batches();
  for (std::size_t index = 0; index < std::min<std::size_t>(sizes.size(), 2); ++index) {
    const Arrangement arrangement{.micro_batch = sizes[index], .accumulate = task_.options.accumulate};
    if (forecast_.alone(arrangement) != nullptr) return arrangement;
  }
  std::rethrow_exception(forecast_.refusal());
}

std::int64_t CardSearch::most_gpus() {
  constexpr std::int64_t kUsualMost = 64;
  if (task_.search.keeps_world_size) return task_.options.job.world_size;
  const std::int64_t least = ceil_div(forecast_.state_bytes(smallest()), std::max(room_bytes_, kGiB));
  return task_.search.max_gpus.value_or(
      std::max(kUsualMost, 4 * static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(least)))));
}

std::vector<Arrangement> CardSearch::with_each_count(const std::string& kind, std::int64_t micro_batch,
                                                     bool checkpoint) {
  const Options& options = task_.options;
  std::int64_t most = most_gpus();
  if (kind == "tp" && !task_.search.keeps_world_size) most = std::min(most, options.job.gpus_per_node);
  if (const auto refused = task_.refused.find(kind); refused != task_.refused.end())
    most = std::min(most, refused->second - 1);
  std::vector<Arrangement> found;
  for (std::int64_t gpus = task_.search.keeps_world_size ? options.job.world_size : 1; gpus <= most; gpus *= 2) {
    Arrangement arrangement{kind, gpus, micro_batch, options.accumulate, checkpoint};
    if (kind.empty() != (gpus == 1)) continue;
    if (task_.search.keeps_batch) {
      const std::int64_t whole = options.batch * options.accumulate;
      const std::int64_t at_once = micro_batch * arrangement.replicas();
      arrangement.accumulate = whole / at_once;
      if (whole % at_once != 0 || arrangement.accumulate > (options.inference ? 1 : kMostAccumulated)) continue;
    }
    found.push_back(std::move(arrangement));
  }
  return found;
}

// Larger micro-batches are added until one fits on no number of GPUs, or does all of the work in one step.
std::vector<Arrangement> CardSearch::arrangements() {
  const Options& options = task_.options;
  const bool varies_checkpoint = !options.checkpoint && !options.checkpoint_blocks && !options.inference;
  std::vector<Arrangement> all;
  for (const std::string& kind : kinds()) {
    for (const bool checkpoint : {false, true}) {
      int refusals = 0;
      for (const std::int64_t micro_batch :
           checkpoint && !varies_checkpoint ? std::vector<std::int64_t>() : micro_batches()) {
        std::vector<Arrangement> counts = with_each_count(kind, micro_batch, checkpoint);
        if (counts.empty()) continue;
        std::erase_if(counts, [&](const Arrangement& each) { return forecast_.alone(each) == nullptr; });
        if (counts.empty() && ++refusals < 2) continue;
        all.insert(all.end(), counts.begin(), counts.end());
        if (std::ranges::none_of(counts, [&](const Arrangement& each) { return may_fit(each); })) break;
        if (!task_.search.keeps_batch && static_cast<double>(micro_batch) >= task_.samples) break;
      }
    }
  }
  return all;
}

bool CardSearch::may_fit(const Arrangement& arrangement) { return forecast_.bytes(arrangement) <= room_bytes_; }

double CardSearch::score(const Arrangement& arrangement, double step_seconds) const {
  const auto gpus = static_cast<double>(arrangement.gpus);
  const auto micro_batch = static_cast<double>(task_.search.keeps_batch ? 1 : arrangement.micro_batch);
  return price_.per_hour * gpus * hours_for(task_.samples, arrangement, step_seconds) *
         std::pow(kGainWorthTwiceTheGpus, std::log2(gpus)) * std::pow(kGainWorthTwiceTheBatch, std::log2(micro_batch));
}

double CardSearch::promise() { return price_.per_hour * forecast_.ideal_seconds(gpu_, smallest()); }

std::optional<Arrangement> CardSearch::most_promising(std::vector<Arrangement> open, double worst) {
  // Sharding can beat the ideal a little: under mixed precision, it casts only its own shard of the weights.
  constexpr double kLeastShareOfIdeal = 0.8;
  std::erase_if(open, [&](const Arrangement& each) { return tried_.contains(each) || !may_fit(each); });
  std::multimap<double, Arrangement> by_ideal;
  for (const Arrangement& each : open) by_ideal.emplace(score(each, forecast_.ideal_seconds(gpu_, each)), each);
  std::optional<Arrangement> best;
  for (const auto& [ideal, arrangement] : by_ideal) {
    if (kLeastShareOfIdeal * ideal >= worst) break;
    if (const double likely = score(arrangement, forecast_.seconds(gpu_, arrangement)); likely < worst) {
      worst = likely;
      best = arrangement;
    }
  }
  return best;
}

// Before a card is given up on a guess, each kind's leanest arrangement is run, on this card or a like one.
std::optional<Arrangement> CardSearch::leanest_unknown(const std::vector<Arrangement>& all) {
  std::map<std::string, Arrangement> leanest;
  for (const Arrangement& each : all) {
    Arrangement& least = leanest.try_emplace(each.parallel, each).first->second;
    if (forecast_.bytes(each) < forecast_.bytes(least)) least = each;
  }
  for (const auto& [kind, arrangement] : leanest) {
    if (!tried_.contains(arrangement) && !forecast_.has_run(arrangement) &&
        forecast_.state_bytes(arrangement) <= room_bytes_)
      return arrangement;
  }
  return std::nullopt;
}

std::optional<double> CardSearch::find_cheapest(double worst) {
  std::optional<double> best;
  while (std::ssize(tried_) < kMostRunsOnACard) {
    const std::vector<Arrangement> all = arrangements();
    std::optional<Arrangement> next = most_promising(all, best ? *best / kGainWorthARun : worst);
    if (!next && !best) {
      const auto is_open = [&](const Arrangement& each) { return !tried_.contains(each) && may_fit(each); };
      if (std::ranges::any_of(all, is_open)) {
        obstacle_ = "Ten other cards promise to cost less.";
        return std::nullopt;
      }
      next = leanest_unknown(all);
    }
    if (!next) {
      obstacle_ = all.empty()
                      ? "The model takes none of the set-ups that these options allow."
                      : fmt::format("No set-up with up to {} of them was found to fit.", format_count(most_gpus()));
      return best;
    }
    if (!run(*next)) continue;
    const double found = score(*next, forecast_.seconds(gpu_, *next));
    best = std::min(best.value_or(found), found);
  }
  obstacle_ = fmt::format("None of the {} most promising set-ups fits.", kMostRunsOnACard);
  return best;
}

void CardSearch::find_one_with(std::int64_t gpus) {
  constexpr int kMostTries = 2;
  for (int tries = 0; tries < kMostTries; ++tries) {
    std::vector<Arrangement> open = arrangements();
    std::erase_if(open, [&](const Arrangement& each) { return each.gpus != gpus; });
    const std::optional<Arrangement> next = most_promising(std::move(open), std::numeric_limits<double>::infinity());
    if (!next || run(*next)) return;
  }
}

bool CardSearch::run(const Arrangement& arrangement) {
  Options options = arrangement.applied_to(task_.options);
  options.gpu = price_.gpu;
  const auto run_with = [&](std::int64_t micro_batches) {
    return arrangement.gpus == 1 ? &task_.evaluator.evaluate(options, micro_batches)
                                 : task_.evaluator.attempt(options, micro_batches);
  };
  const Trial* trial = run_with(kMicroBatchesInSearch);
  if (trial != nullptr && trial->fits() && is_narrow(*trial)) trial = run_with(kMicroBatchesInPlan);
  if (trial == nullptr) {
    // Tensor parallelism can suit the model on fewer GPUs, which divide its heads.
    const bool is_first =
        task_.refused.insert_or_assign(arrangement.parallel, arrangement.splits_tensors() ? arrangement.gpus : 2)
            .second;
    if (is_first) {
      task_.result.notes.push_back(fmt::format("Not searched: {} on {} GPUs. {}", arrangement.parallel,
                                               arrangement.gpus, task_.evaluator.refusal()));
    }
    return false;
  }
  tried_.insert(arrangement);
  forecast_.learn(arrangement, *trial);
  if (!trial->fits()) return false;
  if (!trial->estimate.time) throw Error(trial->estimate.why_no_time);
  list(arrangement, *trial);
  return true;
}

void CardSearch::list(const Arrangement& arrangement, const Trial& trial) {
  SetUp set_up{.gpu = gpu_.name,
               .world_size = arrangement.gpus,
               .parallel = arrangement.parallel,
               .checkpoint = trial.options.checkpoint || trial.options.checkpoint_blocks.has_value(),
               .micro_batch = arrangement.micro_batch,
               .accumulate = arrangement.accumulate,
               .batch = arrangement.batch(),
               .currency = task_.search.prices.currency,
               .options = trial.options,
               .estimate = trial.estimate};
  const StepTime& time = *trial.estimate.time;
  set_up.step_seconds = *plan_of(trial).step_seconds;
  set_up.hours = hours_for(task_.samples, arrangement, set_up.step_seconds);
  if (time.step_seconds > 0) {
    set_up.low_hours = set_up.hours * time.low_seconds / time.step_seconds;
    set_up.high_hours = set_up.hours * time.high_seconds / time.step_seconds;
  }
  set_up.gpu_hours = set_up.hours * static_cast<double>(arrangement.gpus);
  if (!task_.search.prices.prices.empty()) set_up.cost = set_up.gpu_hours * price_.per_hour;
  if (trial.micro_batches < arrangement.accumulate) {
    set_up.notes.push_back(
        fmt::format("It was run with {} micro-batches a step, and its time is scaled up.", trial.micro_batches));
  }
  if (gpu_.architecture() < 80 && setting_of(trial, "precision").starts_with("bf16"))
    set_up.notes.emplace_back("This card has no bf16 arithmetic. It may cost far less with --precision fp16-mixed.");
  set_up.arguments = changed_arguments({.batch = 0, .gpu = ""}, set_up.options);
  set_up.command = "dryfit estimate " + shell_word(task_.result.title);
  for (const std::string& word : set_up.arguments) set_up.command += " " + shell_word(word);
  task_.result.set_ups.push_back(std::move(set_up));
  if (task_.search.on_found) task_.search.on_found(task_.result.set_ups.back());
}

}  // namespace dryfit
