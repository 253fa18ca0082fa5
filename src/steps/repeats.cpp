#include "steps/repeats.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace dryfit::steps {
namespace {

constexpr std::uint8_t kHarmless = 4;
// Budgets are counted in operations, so that a slow host chooses as a fast one does.
constexpr std::int64_t kOperationsForNewSizes = 500'000;
constexpr std::int64_t kMostOperationsKept = 1'500'000;
constexpr std::size_t kMostKinds = 4096;

std::uint64_t hash_of(const Sizes& sizes) { return std::accumulate(sizes.begin(), sizes.end(), std::uint64_t{1}, mix); }

bool covers(const Sizes& larger, const Sizes& smaller) {
  return std::ranges::equal(larger, smaller, std::greater_equal());
}

}  // namespace

std::uint64_t Repeats::id_of(const Caller& caller) {
  return mix(mix(caller.owner, caller.place), caller.has_gradients ? 1 : 0);
}

std::uint64_t Repeats::numbers_of(const Kind& kind, const CallKey& key) {
  std::uint64_t hash = 1;
  for (std::size_t index = 0; index < key.numbers.size(); ++index) {
    if (index >= kind.harmless_changes.size() || kind.harmless_changes[index] < kHarmless)
      hash = mix(hash, key.numbers[index]);
  }
  return hash;
}

// A model that draws its layers at random can do the same twice by chance, so each surprise asks for more runs.
bool Repeats::is_trusted(const Kind& kind, const Entry& entry) {
  return entry.agreeing_runs >= (kind.is_proven ? 1 : 2 + (4 * kind.surprises));
}

std::optional<Action> Repeats::settled(const Caller& caller) const {
  const auto owner = owners_.find(caller.owner);
  if (caller.has_gradients && owner != owners_.end() && owner->second.settled_with_gradients)
    return owner->second.settled_with_gradients;
  const auto record = callers_.find(id_of(caller));
  return record == callers_.end() ? std::nullopt : record->second.settled;
}

// What one call left behind, the next may take away, as with gradients that are reduced only in the last micro-batch.
bool Repeats::was_just_flawed(const Caller& caller) const {
  const auto owner = owners_.find(caller.owner);
  return caller.has_gradients && owner != owners_.end() &&
         owner->second.flawed_step >= std::max<std::int64_t>(steps_ - 1, 1);
}

bool Repeats::must_run(const Kind& kind, const Caller& caller) const {
  // The second and third steps are the ones that are timed. A job's first has not yet shown all its kinds of call.
  const bool is_early = steps_ == 0 ? !is_alone_ && caller.has_gradients : steps_ < 3;
  if (is_early && (caller.has_gradients || kind.next_check_use == Kind().next_check_use)) return true;
  return kind.checked_step < check_step_ || kind.uses >= kind.next_check_use || was_just_flawed(caller);
}

Repeats::Choice Repeats::choose(const CallKey& key, std::int64_t room_bytes) {
  if (kinds_.size() > kMostKinds || operations_kept_ > kMostOperationsKept) {
    kinds_.clear();
    operations_kept_ = 0;
  }
  Kind& kind = kinds_[id_of(key)];
  ++kind.uses;
  const auto entry = kind.entries.find(mix(hash_of(key.sizes), numbers_of(kind, key)));
  const bool is_new = entry == kind.entries.end();
  if (is_new && !kind.last_by_sizes.empty() && !kind.last_by_sizes.contains(hash_of(key.sizes)))
    last_new_sizes_ = steps_;
  if (must_run(kind, key.caller)) {
    // Only a call that was seen before can show a change.
    if (!is_new || operations_on_new_sizes_ > kOperationsForNewSizes) kind.checked_step = steps_;
    if (kind.uses >= kind.next_check_use) kind.next_check_use *= 4;
    return {.is_new = is_new};
  }
  if (!is_new) return is_trusted(kind, entry->second) ? Choice{Action::skip, entry->second.learned} : Choice{};
  if (!kind.is_proven || operations_on_new_sizes_ <= kOperationsForNewSizes) return {.is_new = true};
  return resize(kind, key, room_bytes);
}

// The smallest call that is at least as large in every size gives the memory, and the nearest two the time.
Repeats::Choice Repeats::resize(Kind& kind, const CallKey& key, std::int64_t room_bytes) {
  const std::uint64_t numbers = numbers_of(kind, key);
  const Entry* above = nullptr;
  const Entry* below = nullptr;
  for (const auto& [id, entry] : kind.entries) {
    if (entry.numbers != numbers || !entry.learned->can_be_resized) continue;
    const std::int64_t rise = entry.learned->rise_bytes;
    if (covers(entry.sizes, key.sizes) && (above == nullptr || rise < above->learned->rise_bytes)) above = &entry;
    if (covers(key.sizes, entry.sizes) && (below == nullptr || rise > below->learned->rise_bytes)) below = &entry;
  }
  if (above == nullptr || above->learned->rise_bytes > room_bytes) return {.is_new = true};
  if (!kind.size_rules) {
    std::vector<SizeRules::Example> examples;
    examples.reserve(kind.entries.size());
    for (const auto& [id, entry] : kind.entries) examples.push_back({entry.sizes, entry.learned->result_sizes});
    kind.size_rules.emplace(examples);
  }
  std::optional<Sizes> results = kind.size_rules->apply(key.sizes);
  if (!results || !covers(above->learned->result_sizes, *results)) return {};
  const auto length = [](const Sizes& sizes) { return static_cast<double>(std::reduce(sizes.begin(), sizes.end())); };
  double seconds = above->learned->seconds;
  if (below != nullptr && length(below->sizes) < length(above->sizes)) {
    const double share = (length(key.sizes) - length(below->sizes)) / (length(above->sizes) - length(below->sizes));
    seconds = below->learned->seconds + (share * (seconds - below->learned->seconds));
  }
  return {Action::skip, above->learned, std::move(results), seconds / std::max(above->learned->seconds, 1e-12)};
}

// A learning rate or a step's number changes all the time, and to no effect.
void Repeats::find_harmless_numbers(Kind& kind, const CallKey& key, std::uint64_t digest) {
  Sighting& last = kind.last_by_sizes[hash_of(key.sizes)];
  kind.harmless_changes.resize(key.numbers.size());
  for (std::size_t index = 0; index < key.numbers.size() && last.numbers.size() == key.numbers.size(); ++index) {
    std::uint8_t& changes = kind.harmless_changes[index];
    if (last.numbers[index] == key.numbers[index] || changes >= kHarmless) continue;
    changes = last.digest == digest ? changes + 1 : 0;
    if (changes < kHarmless) continue;
    kind.entries.clear();
    kind.is_proven = kind.surprises == 0;
  }
  last = {key.numbers, digest};
}

void Repeats::learn(const CallKey& key, std::shared_ptr<const Learned> learned) {
  // To look at a call of so few operations costs as much as to run it.
  constexpr std::int64_t kFewestOperations = 4;
  const bool has_few_tensors = !key.sizes.empty() && key.sizes.size() < 32;
  Record& record = callers_[id_of(key.caller)];
  record.flaws_in_a_row = 0;
  if (learned->operations > 0 && learned->operations < kFewestOperations && has_few_tensors && steps_ > 2)
    record.settled = Action::run;
  Kind& kind = kinds_[id_of(key)];
  kind.size_rules.reset();
  const auto id = [&] { return mix(hash_of(key.sizes), numbers_of(kind, key)); };
  const auto known = kind.entries.find(id());
  if (known != kind.entries.end() && known->second.learned->digest != learned->digest) {
    // The first steps differ for reasons that do not come again.
    if (steps_ > 2 && !was_just_flawed(key.caller)) ++kind.surprises;
    kind.is_proven = false;
    kind.entries.clear();
    kind.last_by_sizes.clear();
    kind.harmless_changes.clear();
  }
  find_harmless_numbers(kind, key, learned->digest);
  Entry& entry = kind.entries[id()];
  if (!entry.learned) {
    operations_kept_ += learned->operations;
    if (kind.last_by_sizes.size() > 1) operations_on_new_sizes_ += learned->operations;
  }
  entry = {key.sizes, numbers_of(kind, key), std::move(learned), entry.agreeing_runs + 1};
  constexpr std::size_t kCleanSizesThatProve = 32;
  kind.is_proven |= kind.surprises == 0 && (entry.agreeing_runs >= 2 || kind.entries.size() >= kCleanSizesThatProve);
}

void Repeats::reject(const CallKey& key, const Flaw& flaw) {
  constexpr int kFlawsThatSettle = 4;
  distrust(key);
  Owner& owner = owners_[key.caller.owner];
  owner.flawed_step = steps_;
  Record& record = callers_[id_of(key.caller)];
  if (++record.flaws_in_a_row < kFlawsThatSettle) return;
  record.settled = flaw.allows_descent && is_alone_ ? Action::descend : Action::run;
  if (flaw.in_backward) owner.settled_with_gradients = record.settled;
}

void Repeats::end_step(bool is_check_wanted) {
  ++steps_;
  // Many short loops would otherwise have each of their last steps checked.
  const std::int64_t interval = 4 + (check_step_ / (is_check_wanted ? 64 : 4));
  if (steps_ >= check_step_ + interval) check_step_ = steps_;
}

}  // namespace dryfit::steps
