#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdlib>
#include <map>
#include <vector>

#include "base/text.h"
#include "core/allocator/sizes.h"
#include "dryfit/allocator_settings.h"
#include "dryfit/error.h"

namespace dryfit {
namespace {

using Divisions = decltype(AllocatorSettings::roundup_power2_divisions);

struct Entry {
  std::string key;
  std::string value;

  [[noreturn]] void refuse(std::string_view fix) const {
    throw UsageError(fmt::format("The allocator setting {} cannot be '{}'. {}.", key, printable(value), fix));
  }
};

// PyTorch reads numbers with these two functions, which ignore whatever follows the digits, as in "128mb".
template <typename Number>
std::optional<Number> to_number(std::string_view text) {
  try {
    if constexpr (std::is_integral_v<Number>) {
      return std::stoull(std::string(text));
    } else {
      return std::stod(std::string(text));
    }
  } catch (const std::logic_error&) {
    return std::nullopt;
  }
}

bool read_switch(const Entry& entry) {
  if (entry.value != "True" && entry.value != "False") entry.refuse("PyTorch takes only True or False, spelt so");
  return entry.value == "True";
}

std::int64_t read_mebibytes(const Entry& entry, std::int64_t least_bytes) {
  const auto count = to_number<std::uint64_t>(entry.value);
  if (!count || *count < static_cast<std::uint64_t>(least_bytes / kMiB)) {
    entry.refuse(fmt::format("Give a whole number of MiB, at least {}", least_bytes / kMiB));
  }
  return static_cast<std::int64_t>(std::min<std::uint64_t>(*count, allocator::kLargestRequestBytes / kMiB)) * kMiB;
}

std::int64_t read_division_count(const Entry& entry, std::string_view text) {
  const auto count = to_number<std::uint64_t>(text);
  if (!count || *count > std::numeric_limits<std::uint32_t>::max() || (*count != 0 && !std::has_single_bit(*count))) {
    entry.refuse("Give a power of two, 0 for no rounding, or a list by size in MiB such as [256:1,512:2,>:4]");
  }
  return static_cast<std::int64_t>(*count);
}

void read_divisions(const Entry& entry, Divisions& divisions) {
  if (!entry.value.starts_with('[')) return divisions.fill(read_division_count(entry, entry.value));
  if (!entry.value.ends_with(']')) entry.refuse("Close the list with ]");
  std::optional<std::size_t> previous;
  for (const std::string& item : split(std::string_view(entry.value).substr(1, entry.value.size() - 2), ',')) {
    if (item.empty()) continue;
    const std::vector<std::string> parts = split(item, ':');
    const auto mebibytes = to_number<std::uint64_t>(parts[0]);
    if (parts.size() != 2 || (parts[0] != ">" && !std::has_single_bit(mebibytes.value_or(0)))) {
      entry.refuse("Give SIZE:DIVISIONS pairs, each size in MiB a power of two or >, such as [256:1,512:2,>:4]");
    }
    const std::int64_t count = read_division_count(entry, parts[1]);
    if (!mebibytes) {
      std::fill(divisions.begin() + previous.value_or(0) + 1, divisions.end(), count);
      continue;
    }
    const std::size_t index = std::min<std::size_t>(std::countr_zero(*mebibytes), divisions.size() - 1);
    // The first pair also covers all smaller sizes.
    std::fill(divisions.begin() + (previous ? index : 0), divisions.begin() + index + 1, count);
    previous = index;
  }
}

void read_backend(const Entry& entry, AllocatorSettings& /*settings*/) {
  if (entry.value == "cudaMallocAsync") {
    entry.refuse("That allocator lives in the CUDA driver, and dryfit models only PyTorch's own. Use backend:native");
  }
  if (entry.value != "native") entry.refuse("Use backend:native");
}

void ignore_switch(const Entry& entry, AllocatorSettings& /*settings*/) { read_switch(entry); }

void ignore_value(const Entry& /*entry*/, AllocatorSettings& /*settings*/) {}

void ignore_count(const Entry& entry, AllocatorSettings& /*settings*/) {
  if (!to_number<std::uint64_t>(entry.value)) entry.refuse("Give a whole number");
}

using Reader = void (*)(const Entry&, AllocatorSettings&);

const std::map<std::string, Reader>& readers() {
  static const std::map<std::string, Reader> table = {
      {"expandable_segments",
       [](const Entry& entry, AllocatorSettings& settings) { settings.expandable_segments = read_switch(entry); }},
      {"max_split_size_mb",
       [](const Entry& entry, AllocatorSettings& settings) {
         settings.max_split_size_bytes = read_mebibytes(entry, settings.large_segment_bytes);
       }},
      {"max_non_split_rounding_mb",
       [](const Entry& entry, AllocatorSettings& settings) {
         settings.max_non_split_rounding_bytes = read_mebibytes(entry, settings.large_segment_bytes);
       }},
      {"large_segment_size_mb",
       [](const Entry& entry, AllocatorSettings& settings) {
         settings.large_segment_bytes = read_mebibytes(entry, allocator::kOwnSegmentFromBytes + kMiB);
       }},
      {"garbage_collection_threshold",
       [](const Entry& entry, AllocatorSettings& settings) {
         const double share = to_number<double>(entry.value).value_or(-1);
         if (!(share > 0 && share < 1)) entry.refuse("Give a number above 0 and below 1, such as 0.8");
         settings.garbage_collection_threshold = share;
       }},
      {"per_process_memory_fraction",
       [](const Entry& entry, AllocatorSettings& settings) {
         const double share = to_number<double>(entry.value).value_or(-1);
         if (!(share >= 0 && share <= 1)) entry.refuse("Give a number from 0 to 1, such as 0.5");
         settings.per_process_memory_fraction = share;
       }},
      {"roundup_power2_divisions",
       [](const Entry& entry, AllocatorSettings& settings) {
         read_divisions(entry, settings.roundup_power2_divisions);
       }},
      {"throw_on_cudamalloc_oom",
       [](const Entry& entry, AllocatorSettings& settings) { settings.throw_on_cudamalloc_oom = read_switch(entry); }},
      {"pinned_max_cached_size_mb",
       [](const Entry& entry, AllocatorSettings& settings) {
         settings.pinned_max_cached_bytes = read_mebibytes(entry, 0);
       }},
      {"pinned_max_round_threshold_mb",
       [](const Entry& entry, AllocatorSettings& settings) {
         settings.pinned_max_round_bytes = read_mebibytes(entry, 0);
       }},
      {"backend", read_backend},
      // These concern address ranges, host memory, locks and graph capture.
      {"expandable_segments_reserve", ignore_value},
      {"expandable_segments_reserve_by_class", ignore_value},
      {"graph_capture_record_stream_reuse", ignore_switch},
      {"pinned_free_catch_all", ignore_switch},
      {"pinned_num_register_threads", ignore_count},
      {"pinned_reserve_segment_size_mb", ignore_count},
      {"pinned_use_background_threads", ignore_switch},
      {"pinned_use_cuda_host_register", ignore_switch},
      {"pinned_use_hip_host_register", ignore_switch},
      {"release_lock_on_cudamalloc", ignore_switch},
      {"release_lock_on_hipmalloc", ignore_switch},
  };
  return table;
}

// Splits at the commas outside brackets, and drops white space as PyTorch does.
std::vector<std::string> split_entries(std::string_view text) {
  std::vector<std::string> entries(1);
  bool in_list = false;
  for (const char letter : text) {
    if (letter == '[' || letter == ']') in_list = letter == '[';
    if (letter == ',' && !in_list) {
      entries.emplace_back();
    } else if (std::isspace(static_cast<unsigned char>(letter)) == 0) {
      entries.back() += letter;
    }
  }
  std::erase(entries, "");
  return entries;
}

Entry read_entry(const std::string& text) {
  const std::size_t end = text.find_first_of(":=");
  const std::string key = text.substr(0, end);
  if (!readers().contains(key)) {
    std::vector<std::string> keys;
    for (const auto& [name, reader] : readers()) {
      if (reader != ignore_value) keys.push_back(name);
    }
    throw UsageError(
        fmt::format("PyTorch has no allocator setting '{}'. {}The settings are in docs/reference/allocator.md.",
                    printable(key), did_you_mean(key, keys)));
  }
  if (end == std::string::npos || text[end] != ':') {
    throw UsageError(
        fmt::format("The allocator setting '{}' lacks a colon. Write it as {}:VALUE.", printable(text), key));
  }
  Entry entry{key, text.substr(end + 1)};
  if (!entry.value.starts_with('[') && entry.value.find(':') != std::string::npos) {
    entry.refuse("Put a comma between settings");
  }
  return entry;
}

std::string divisions_text(const Divisions& divisions) {
  if (std::ranges::count(divisions, divisions[0]) == std::ssize(divisions)) return std::to_string(divisions[0]);
  std::size_t first = 0;
  while (divisions[first + 1] == divisions[0]) ++first;
  std::size_t last = divisions.size() - 1;
  while (divisions[last] == divisions.back()) --last;
  std::string text = "[";
  for (std::size_t index = first; index <= last; ++index) text += fmt::format("{}:{},", 1 << index, divisions[index]);
  return fmt::format("{}>:{}]", text, divisions.back());
}

}  // namespace

AllocatorSettings AllocatorSettings::parse(std::string_view text) { return AllocatorSettings{}.updated(text); }

AllocatorSettings AllocatorSettings::updated(std::string_view text) const {
  AllocatorSettings settings = *this;
  settings.max_split_size_bytes.reset();
  settings.max_non_split_rounding_bytes.reset();
  settings.garbage_collection_threshold = 0;
  settings.roundup_power2_divisions = {};
  std::vector<Entry> entries;
  for (const std::string& entry : split_entries(text)) entries.push_back(read_entry(entry));
  // The segment size is the lower bound of two other settings, wherever it stands.
  std::ranges::stable_partition(entries, [](const Entry& entry) { return entry.key == "large_segment_size_mb"; });
  for (const Entry& entry : entries) readers().at(entry.key)(entry, settings);
  return settings;
}

std::string AllocatorSettings::environment_text() {
  // The older names win, although PyTorch's header says otherwise.
  for (const char* name : {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}) {
    if (const char* text = std::getenv(name)) return text;
  }
  return "";
}

std::string AllocatorSettings::text() const {
  const AllocatorSettings defaults;
  std::vector<std::string> entries;
  const auto add = [&](std::string_view key, const auto& value) {
    entries.push_back(fmt::format("{}:{}", key, value));
  };
  if (expandable_segments) add("expandable_segments", "True");
  if (large_segment_bytes != defaults.large_segment_bytes) add("large_segment_size_mb", large_segment_bytes / kMiB);
  if (max_split_size_bytes) add("max_split_size_mb", *max_split_size_bytes / kMiB);
  if (max_non_split_rounding_bytes) add("max_non_split_rounding_mb", *max_non_split_rounding_bytes / kMiB);
  if (roundup_power2_divisions != Divisions{})
    add("roundup_power2_divisions", divisions_text(roundup_power2_divisions));
  if (garbage_collection_threshold > 0) add("garbage_collection_threshold", garbage_collection_threshold);
  if (per_process_memory_fraction < 1) add("per_process_memory_fraction", per_process_memory_fraction);
  if (throw_on_cudamalloc_oom) add("throw_on_cudamalloc_oom", "True");
  if (pinned_max_round_bytes) add("pinned_max_round_threshold_mb", *pinned_max_round_bytes / kMiB);
  if (pinned_max_cached_bytes) add("pinned_max_cached_size_mb", *pinned_max_cached_bytes / kMiB);
  return join(entries, ",");
}

}  // namespace dryfit
