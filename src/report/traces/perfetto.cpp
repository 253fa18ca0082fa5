#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>

#include "base/json.h"
#include "base/text.h"
#include "core/analysis/analysis.h"
#include "core/analysis/members.h"
#include "core/analysis/memory_timeline.h"
#include "report/documents/wording.h"
#include "report/traces/playback.h"
#include "report/traces/traces.h"

namespace dryfit {
namespace {

constexpr int kPhaseTrack = 1;
constexpr int kModuleTrack = 2;
constexpr int kFirstStreamTrack = 3;

std::string json_text(std::string_view text) { return dump_json(Json(text), -1); }

// Viewers nest slices by exact times, so they are rounded once, to whole nanoseconds.
double trace_time(double seconds) { return std::isfinite(seconds) ? std::round(seconds * 1e9) / 1e3 : 0; }

/// Writes the text directly: a million operations would take gigabytes as Json values.
class TraceWriter {
 public:
  /// A viewer shows each `process` as a group of tracks.
  TraceWriter(std::string& text, std::size_t process, std::string_view title, const Estimate& estimate,
              const RankTimes& times)
      : recording_(*estimate.recording), playback_(estimate, times), text_(text), process_(process) {
    const char* const kind = estimate.time ? "predicted times" : "no times: each operation is drawn 1 us long";
    emit(R"("ph":"M","name":"process_name","args":{{"name":{}}})", json_text(fmt::format("{} [{}]", title, kind)));
    name_track(kPhaseTrack, "steps and phases");
    name_track(kModuleTrack, "modules");
    for (const Signature& signature : recording_.signatures) kernels_.push_back(kernel_fields(signature));
  }

  void write() {
    sample_memory(recording_, {0, recording_.events.size()}, [&](const MemorySample& sample) { add(sample); });
    open_only(kPhaseTrack, open_phases_, {}, playback_.seconds());
    open_only(kModuleTrack, open_modules_, {}, playback_.seconds());
  }

 private:
  template <typename... Arguments>
  void emit(fmt::format_string<Arguments...> fields, Arguments&&... arguments) {
    text_ += fmt::format("{}\n{{\"pid\":{},", text_.ends_with('[') ? "" : ",", process_);
    text_ += fmt::format(fields, std::forward<Arguments>(arguments)...);
    text_ += '}';
  }

  void name_track(int track, std::string_view name) {
    emit(R"("tid":{},"ph":"M","name":"thread_name","args":{{"name":"{}"}})", track, name);
  }

  [[nodiscard]] std::string kernel_fields(const Signature& signature) const {
    const auto listed = [&](const std::vector<Index>& tensors) {
      std::vector<std::string> texts;
      texts.reserve(tensors.size());
      for (const Index tensor : tensors) texts.push_back(recording_.tensor_text(tensor));
      return json_text(join(texts, ", "));
    };
    return fmt::format(R"("name":{},"cat":"{}","args":{{"inputs":{},"outputs":{},"flops":{},"bytes_moved":{})",
                       json_text(signature.name), to_string(signature.work.kind), listed(signature.inputs),
                       listed(signature.outputs), signature.work.flops, signature.work.bytes_moved);
  }

  /// Ends and begins slices so that those open on `track` are `wanted`, outermost first.
  void open_only(int track, std::vector<std::string>& open, std::vector<std::string> wanted, double seconds) {
    const auto [stale, fresh] = std::ranges::mismatch(open, wanted);
    for (auto slice = stale; slice != open.end(); ++slice) {
      emit(R"("tid":{},"ph":"E","ts":{:.3f})", track, trace_time(seconds));
    }
    for (auto slice = fresh; slice != wanted.end(); ++slice) {
      emit(R"("tid":{},"ph":"B","ts":{:.3f},"name":{})", track, trace_time(seconds), json_text(*slice));
    }
    open = std::move(wanted);
  }

  void add_scopes(std::size_t position, double seconds) {
    const Event& event = recording_.events[position];
    const std::int64_t step = step_number(recording_, position);
    std::vector<std::string> phases = {step > 0 ? fmt::format("step {}", step) : "outside the steps",
                                       std::string(to_string(event.phase))};
    if (phases != open_phases_) open_only(kModuleTrack, open_modules_, {}, seconds);
    open_only(kPhaseTrack, open_phases_, std::move(phases), seconds);
    std::vector<std::string> modules;
    for (Index module = event.module; module != kNone; module = recording_.modules[module].parent) {
      modules.push_back(recording_.module_name(module));
    }
    std::ranges::reverse(modules);
    open_only(kModuleTrack, open_modules_, std::move(modules), seconds);
  }

  void add_counters(const MemorySample& sample, double seconds) {
    const auto count = [&](std::string_view name, std::int64_t bytes, std::int64_t last) {
      if (bytes == last) return;
      emit(R"("ph":"C","ts":{:.3f},"name":"{}","args":{{"bytes":{}}})", trace_time(seconds), name, bytes);
    };
    count("allocated", sample.allocated_bytes, last_.allocated_bytes);
    count("reserved", sample.reserved_bytes, last_.reserved_bytes);
    for (const Category category : kCategories)
      count(to_string(category), sample.bytes[category], last_.bytes[category]);
    last_ = sample;
  }

  void add(const MemorySample& sample) {
    const double before = playback_.seconds();
    const Clock::Span span = playback_.play_to(sample.event + 1);
    add_counters(sample, before);
    const Event& event = recording_.events[sample.event];
    if (event.kind != EventKind::operation || event.device != recording_.device) return;
    add_scopes(sample.event, before);
    const int track = kFirstStreamTrack + event.stream;
    if (streams_.insert(event.stream).second) name_track(track, fmt::format("stream {}", event.stream));
    const double start = trace_time(span.start_seconds);
    emit(R"("tid":{},"ph":"X","ts":{:.3f},"dur":{:.3f},{},"source":{}}})", track, start,
         trace_time(span.end_seconds) - start, kernels_[event.subject],
         json_text(recording_.source_text(event.source)));
  }

  const Recording& recording_;
  Playback playback_;
  std::string& text_;
  std::size_t process_;
  std::vector<std::string> kernels_;  ///< By signature.
  std::vector<std::string> open_phases_;
  std::vector<std::string> open_modules_;
  std::set<Index> streams_;
  MemorySample last_;
};

}  // namespace

std::string to_perfetto(const Estimate& estimate) {
  std::string text = R"({"displayTimeUnit":"ms","traceEvents":[)";
  const Recording& recording = *estimate.recording;
  const std::vector<RankTimes> times =
      has_joined_times(estimate) ? join_ranks(members_of(recording)) : std::vector<RankTimes>(estimate.members.size());
  for (std::size_t index = 0; index < estimate.members.size(); ++index) {
    const Estimate& member = estimate.members[index];
    const std::string title = fmt::format("{}: {}", member_name(*member.recording), title_of(recording));
    TraceWriter(text, index + 1, title, member, times[index]).write();
  }
  if (estimate.members.empty()) TraceWriter(text, 1, heading(recording), estimate, {}).write();
  text += "\n]}\n";
  return text;
}

}  // namespace dryfit
