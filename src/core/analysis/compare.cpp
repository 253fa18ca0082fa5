#include "dryfit/compare.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <map>

#include "base/text.h"
#include "core/analysis/analysis.h"
#include "dryfit/units.h"

namespace dryfit {
namespace {

class ChangeTally {
 public:
  using Side = std::int64_t MemoryChange::*;

  void add(const std::string& name, Side side, std::int64_t bytes) {
    changes_.try_emplace(name, MemoryChange{name}).first->second.*side += bytes;
  }

  [[nodiscard]] std::vector<MemoryChange> changed() const {
    std::vector<MemoryChange> list;
    for (const auto& [name, change] : changes_) {
      if (change.change_bytes() != 0) list.push_back(change);
    }
    std::ranges::stable_sort(list, std::greater(), [](const auto& change) { return std::abs(change.change_bytes()); });
    return list;
  }

 private:
  std::map<std::string, MemoryChange> changes_;
};

std::vector<MemoryChange> fold_changes(const std::vector<MemoryChange>& modules) {
  std::map<std::string, int> repeats;
  for (const MemoryChange& module : modules) ++repeats[fold_repeats(module.name)];
  ChangeTally folded;
  for (const MemoryChange& module : modules) {
    const std::string group = fold_repeats(module.name);
    const std::string& name = repeats[group] > 1 ? group : module.name;
    folded.add(name, &MemoryChange::before_bytes, module.before_bytes);
    folded.add(name, &MemoryChange::after_bytes, module.after_bytes);
  }
  return folded.changed();
}

void add_memory_changes(Comparison& comparison) {
  ChangeTally categories;
  ChangeTally modules;
  ChangeTally tensors;
  const auto add_side = [&](const Estimate& estimate, ChangeTally::Side side) {
    const Recording& recording = *estimate.recording;
    for (const LiveBlock& block : blocks_live_after(recording, estimate.memory.peak.event)) {
      const std::int64_t bytes = block.allocation->block_bytes;
      categories.add(std::string(to_string(block.category)), side, bytes);
      modules.add(block.module == kNone ? kOutsideTheModel : recording.module_name(block.module), side, bytes);
      tensors.add(describe_tensor(recording, block), side, bytes);
    }
  };
  add_side(comparison.before, &MemoryChange::before_bytes);
  add_side(comparison.after, &MemoryChange::after_bytes);
  comparison.categories = categories.changed();
  comparison.modules = fold_changes(modules.changed());
  comparison.tensors = tensors.changed();
}

std::vector<SettingChange> changed_settings(const Recording& before, const Recording& after) {
  std::map<std::string, SettingChange> all;
  const auto add_side = [&](const Recording& recording, std::string SettingChange::* side) {
    const auto add = [&](const std::string& name, const std::string& value) {
      all.try_emplace(name, SettingChange{name}).first->second.*side = value;
    };
    add("model", recording.title);
    add("gpu", recording.gpu.name);
    add("memory", recording.memory_limit_bytes ? format_bytes(*recording.memory_limit_bytes) : "unlimited");
    add("gpus-per-node", std::to_string(recording.job.gpus_per_node));
    add("network-gbps", std::to_string(recording.job.network_gbps));
    add("allocator", recording.allocator_settings);
    add("torch", recording.torch_version);
    add("dryfit", recording.dryfit_version);
    for (const auto& [name, value] : recording.settings) add(name, value.empty() ? "on" : value);
  };
  add_side(before, &SettingChange::before);
  add_side(after, &SettingChange::after);
  std::vector<SettingChange> changed;
  for (const auto& [name, setting] : all) {
    if (setting.before != setting.after) changed.push_back(setting);
  }
  return changed;
}

bool stopped_early(const Recording& recording) {
  return recording.cut_short || (recording.out_of_memory && recording.out_of_memory->raised);
}

std::vector<std::string> comparison_notes(const Estimate& before, const Estimate& after) {
  std::vector<std::string> notes;
  for (const Estimate* side : {&before, &after}) {
    if (!stopped_early(*side->recording)) continue;
    notes.push_back(fmt::format("The {} run failed or ran out of memory, so its figures cover only what ran.",
                                side == &before ? "first" : "second"));
  }
  if (before.memory.peak.phase != after.memory.peak.phase) {
    notes.push_back(fmt::format("The peak moved from the {} phase to the {} phase, so different moments are compared.",
                                to_string(before.memory.peak.phase), to_string(after.memory.peak.phase)));
  }
  if (before.recording->dryfit_version != after.recording->dryfit_version) {
    notes.emplace_back("Different versions of dryfit made these, so some of the change may be dryfit's own.");
  }
  return notes;
}

}  // namespace

Growth parse_growth(std::string_view text) {
  const std::string_view limit = trim(text);
  double number = 0;
  const auto [end, status] = std::from_chars(limit.begin(), limit.end(), number);
  const std::string_view unit = trim({end, limit.end()});
  if (status == std::errc{} && number >= 0 && number < 1e18) {
    if (unit == "%") return {.share = number / 100};
    try {
      return {.bytes = number == 0 && (unit.empty() || parse_memory(fmt::format("1{}", unit)))
                           ? 0
                           : parse_memory(limit).value_or(0)};
    } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): the message below names both forms.
    }
  }
  throw UsageError(fmt::format(
      "'{}' is not a limit on growth. Give a share such as 5% or 2.5%, or a size such as 200MiB.", printable(text)));
}

Comparison compare(const Estimate& before, const Estimate& after, const std::optional<Growth>& max_growth) {
  Comparison comparison{.before = before,
                        .after = after,
                        .growth_bytes = after.memory.peak_allocated_bytes - before.memory.peak_allocated_bytes,
                        .complete = !stopped_early(*before.recording) && !stopped_early(*after.recording),
                        .settings = changed_settings(*before.recording, *after.recording),
                        .notes = comparison_notes(before, after)};
  if (max_growth) {
    // The small excess keeps a growth of exactly 29% from failing because 0.29 is a little less in binary.
    const double share_bytes =
        max_growth->share * static_cast<double>(before.memory.peak_allocated_bytes) * (1 + 1e-15);
    comparison.allowed_bytes = static_cast<std::int64_t>(std::min(share_bytes, 0x1p61)) + max_growth->bytes;
    comparison.passed = comparison.complete && comparison.growth_bytes <= *comparison.allowed_bytes;
  }
  add_memory_changes(comparison);
  return comparison;
}

}  // namespace dryfit
