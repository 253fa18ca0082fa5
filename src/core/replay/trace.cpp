// Reads a history written as JSON lines: action, addr, size and stream, after any init_segment and init_block lines.

#include <fmt/format.h>

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "core/replay/history.h"
#include "dryfit/error.h"

namespace dryfit::history {
namespace {

std::int64_t integer(const Json& record, const char* key) {
  const auto value = record.find(key);
  if (value == record.end() || !value->is_number_integer())
    throw Error(fmt::format("it has no whole number '{}'", key));
  return value->get<std::int64_t>();
}

Json parse_line(std::string_view line) {
  try {
    return parse_json(line, "the line");
  } catch (const Error&) {
    throw Error("it is cut short or is not JSON. A trace has one object on each line");
  }
}

void read_line(std::string_view line, Layout& start, std::vector<Event>& events) {
  const Json record = parse_line(line);
  const auto named = record.find("action");
  if (named == record.end() || !named->is_string()) {
    throw Error("it has no 'action'. Each line of a trace has action, addr, size and stream");
  }
  const auto& name = named->get_ref<const std::string&>();
  if (name == "snapshot") return;
  const auto action = action_named(name);
  if (!action && name != "init_segment" && name != "init_block") {
    throw Error(fmt::format("it has the unknown action '{}'. The actions are in docs/reference/allocator.md",
                            printable(name.substr(0, 40))));
  }
  const std::uint64_t address = action == Action::kOutOfMemory ? 0 : checked_address(integer(record, "addr"));
  const std::int64_t bytes = checked_size(integer(record, "size"));
  const StreamId stream = integer(record, "stream");
  if (action) {
    events.push_back({*action, address, bytes, stream});
  } else if (name == "init_segment") {
    start.add(Segment{address, bytes, stream, false, false, {}});
  } else {
    start.add(Segment::Block{address, 0, bytes, false});
  }
}

}  // namespace

History read_trace(std::string_view text) {
  History history;
  Layout start;
  for (std::int64_t number = 1; !text.empty(); ++number) {
    const std::size_t end = std::min(text.find('\n'), text.size() - 1);
    const std::string_view line = trim(text.substr(0, end + 1));
    text.remove_prefix(end + 1);
    try {
      if (!line.empty()) read_line(line, start, history.events);
    } catch (const Error& error) {
      throw Error(fmt::format("at line {}, {}", number, error.what()));
    }
  }
  if (history.events.empty()) throw Error("it holds no history of allocations. Add the lines with the action 'alloc'");
  const bool expandable = std::ranges::any_of(history.events, [](const Event& event) {
    return event.action == Action::kSegmentMap || event.action == Action::kSegmentUnmap;
  });
  history.settings.expandable_segments = expandable;
  for (auto& [address, segment] : start.segments) segment.expandable = expandable;
  history.assumptions.push_back(
      fmt::format("A trace does not state its allocator settings. Going by its segments, it ran with {}.",
                  expandable ? history.settings.text() : "PyTorch's defaults"));
  complete(history, start);
  return history;
}

}  // namespace dryfit::history
