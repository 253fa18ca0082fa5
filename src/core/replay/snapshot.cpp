// Reads what torch.cuda.memory._dump_snapshot writes.

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "core/replay/history.h"
#include "core/replay/pickle.h"
#include "dryfit/error.h"

namespace dryfit::history {
namespace {

using Value = Pickle::Value;
using Kind = Value::Kind;

const Value* find(const Value& record, std::string_view key, Kind kind) {
  const Value* value = record.find(key);
  return value != nullptr && value->kind == kind ? value : nullptr;
}

const Value& field(const Value& record, std::string_view key, Kind kind) {
  if (const Value* value = find(record, key, kind)) return *value;
  throw Error(
      fmt::format("'{}' is missing or of the wrong type. Give a file from torch.cuda.memory._dump_snapshot", key));
}

std::int64_t integer(const Value& record, std::string_view key) { return field(record, key, Kind::kInteger).integer; }

bool is_true(const Value& record, std::string_view key) {
  const Value* value = find(record, key, Kind::kBool);
  return value != nullptr && value->integer != 0;
}

bool in_private_pool(const Value& record, std::string_view key) {
  const Value* pool = find(record, key, Kind::kList);
  const auto set = [](const Value* part) { return part->kind == Kind::kInteger && part->integer != 0; };
  return pool != nullptr && pool->items.size() == 2 && std::ranges::any_of(pool->items, set);
}

[[noreturn]] void explain_missing_history() {
  throw Error(
      "it lists segments but no history of allocations. Call torch.cuda.memory._record_memory_history() before "
      "the work, and _dump_snapshot() before you turn the recording off");
}

std::vector<Event> read_events(const Value& trace) {
  std::vector<Event> events;
  for (const Value* entry : trace.items) {
    const auto action = action_named(field(*entry, "action", Kind::kText).text);
    if (!action) continue;
    Event event{*action, 0, checked_size(integer(*entry, "size")), integer(*entry, "stream")};
    if (action != Action::kOutOfMemory) {
      event.address = checked_address(integer(*entry, "addr"));
    } else if (const Value* free = find(*entry, "device_free", Kind::kInteger)) {
      event.device_free_bytes = free->integer == 0 ? 0 : checked_size(free->integer);
    }
    events.push_back(event);
  }
  return events;
}

void choose_device(const Value& traces, std::optional<int> wanted, History& history) {
  constexpr std::size_t kMostDevices = 128;
  if (traces.items.size() > kMostDevices) throw Error(fmt::format("it lists more than {} devices", kMostDevices));
  const auto interest = [](const std::vector<Event>& events) {
    return std::pair(std::ranges::count(events, Action::kOutOfMemory, &Event::action) > 0, events.size());
  };
  std::vector<std::string> recorded;
  for (int device = 0; device < std::ssize(traces.items); ++device) {
    if (traces.items[device]->kind != Kind::kList) throw Error("its 'device_traces' are not lists");
    std::vector<Event> events = read_events(*traces.items[device]);
    if (events.empty()) continue;
    recorded.push_back(std::to_string(device));
    if (wanted ? device != *wanted : interest(events) <= interest(history.events)) continue;
    history.device = device;
    history.events = std::move(events);
  }
  if (recorded.empty()) explain_missing_history();
  if (history.events.empty()) {
    throw UsageError(
        fmt::format("it has no history for device {}. Give --device {}", wanted.value_or(0), join(recorded, " or ")));
  }
  if (wanted || recorded.size() == 1) return;
  history.assumptions.push_back(fmt::format("Devices {} have a history. This is device {}; --device chooses another.",
                                            join(recorded, ", "), history.device));
}

void add_segment(const Value& record, Layout& layout) {
  const std::uint64_t start = checked_address(integer(record, "address"));
  layout.add(Segment{start,
                     checked_size(integer(record, "total_size")),
                     integer(record, "stream"),
                     false,
                     is_true(record, "is_expandable"),
                     {}});
  // Older snapshots give no block addresses, but the blocks follow one another.
  std::uint64_t address = start;
  for (const Value* block : field(record, "blocks", Kind::kList).items) {
    const std::int64_t bytes = checked_size(integer(*block, "size"));
    const std::string_view state = field(*block, "state", Kind::kText).text;
    const Value* requested = find(*block, "requested_size", Kind::kInteger);
    if (state != "inactive") {
      layout.add(Segment::Block{address, bytes, requested != nullptr ? checked_size(requested->integer) : bytes,
                                state != "active_allocated"});
    }
    address = checked_address(static_cast<std::int64_t>(address) + bytes);
  }
  if (address != start + layout.segments.at(start).bytes) {
    throw Error(fmt::format("the blocks of its segment at {:#x} do not add up", start));
  }
}

void read_settings(const Value& snapshot, const Layout& layout, History& history) {
  const Value* stated = find(snapshot, "allocator_settings", Kind::kDict);
  const Value* text = stated == nullptr ? nullptr : find(*stated, "PYTORCH_CUDA_ALLOC_CONF", Kind::kText);
  std::string source = "The snapshot does not state its allocator settings";
  if (text != nullptr) {
    try {
      history.settings = AllocatorSettings::parse(text->text);
      source = "The snapshot states only the allocator settings that were set last";
    } catch (const UsageError&) {
      source = "The snapshot states allocator settings that dryfit cannot read";
    }
  }
  // What the allocator did outranks the text, which a later call may have replaced or the platform ignored.
  const auto last =
      std::find_if(history.events.rbegin(), history.events.rend(), [](const Event& event) { return event.reserves(); });
  history.settings.expandable_segments =
      last != history.events.rend()
          ? last->action == Action::kSegmentMap
          : std::ranges::any_of(layout.segments, [](const auto& entry) { return entry.second.expandable; });
  const std::string told = history.settings.text();
  history.assumptions.push_back(fmt::format("{}. All of the history is taken to have run with {}.", source,
                                            told.empty() ? "PyTorch's defaults" : told));
}

}  // namespace

History read_snapshot(std::string_view bytes, std::optional<int> device) {
  const Pickle pickle(bytes);
  const Value& snapshot = pickle.root();
  // torch.cuda.memory_snapshot() gives the segments alone.
  if (snapshot.kind == Kind::kList && !snapshot.items.empty() && snapshot.items[0]->find("total_size") != nullptr)
    explain_missing_history();
  const Value& segments = field(snapshot, "segments", Kind::kList);
  if (snapshot.find("device_traces") == nullptr) explain_missing_history();

  History history;
  const Value& traces = field(snapshot, "device_traces", Kind::kList);
  choose_device(traces, device, history);
  Layout layout;
  bool private_pools = false;
  for (const Value* segment : segments.items) {
    if (integer(*segment, "device") != history.device) continue;
    add_segment(*segment, layout);
    private_pools |= in_private_pool(*segment, "segment_pool_id");
  }
  read_settings(snapshot, layout, history);
  if (private_pools) {
    history.assumptions.emplace_back(
        "Private pools (CUDA graphs, torch.cuda.MemPool) are replayed as part of the shared pool, which errs towards "
        "less memory.");
  }
  complete(history, rewind(std::move(layout), history.events));
  return history;
}

}  // namespace dryfit::history
