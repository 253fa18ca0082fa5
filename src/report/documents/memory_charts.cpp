#include "report/documents/memory_charts.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/analysis/analysis.h"
#include "core/analysis/memory_timeline.h"
#include "report/traces/playback.h"

namespace dryfit {
namespace {

constexpr double kTimelineColumns = 600;
constexpr std::size_t kMostPhaseBands = 200;
constexpr std::size_t kMostTreeNodes = 4000;

struct TimelinePoint {
  MemorySample sample;
  std::int64_t operation = 0;
  double seconds = 0;
};

/// Thins samples to the lowest and the highest of each stretch. A stretch is narrow on both of the chart's axes.
class Thinner {
 public:
  Thinner(double seconds, double operations, std::size_t peak_event)
      : most_seconds_(seconds / kTimelineColumns), most_operations_(operations / kTimelineColumns), peak_(peak_event) {}

  void add(const TimelinePoint& point, double end_seconds) {
    if (!first_) first_ = lowest_ = highest_ = point;
    const std::int64_t bytes = point.sample.allocated_bytes;
    if (bytes < lowest_.sample.allocated_bytes) lowest_ = point;
    if (bytes > highest_.sample.allocated_bytes || point.sample.highest_event == peak_) highest_ = point;
    last_ = point;
    if (end_seconds - first_->seconds > most_seconds_ ||
        static_cast<double>(point.operation + 1 - first_->operation) > most_operations_) {
      close();
    }
  }

  std::vector<TimelinePoint> finish() {
    if (first_) close();
    return std::move(kept_);
  }

 private:
  // The last one stays too, because it may be the long operation that fills the stretch.
  void close() {
    if (highest_.operation < lowest_.operation) std::swap(highest_, lowest_);
    for (const TimelinePoint* point : {&lowest_, &highest_, &last_}) {
      if (kept_.empty() || kept_.back().operation < point->operation) kept_.push_back(*point);
    }
    first_.reset();
  }

  double most_seconds_;
  double most_operations_;
  std::size_t peak_;
  std::optional<TimelinePoint> first_;
  TimelinePoint lowest_;
  TimelinePoint highest_;
  TimelinePoint last_;
  std::vector<TimelinePoint> kept_;
};

Json point_json(const Recording& recording, const TimelinePoint& point) {
  const Event& event = recording.events[point.sample.event];
  std::string where = event.kind == EventKind::operation ? recording.signatures[event.subject].name : "the end";
  if (event.module != kNone) where += " in " + recording.module_name(event.module);
  Json bytes = Json::array();
  for (const Category category : kCategories) bytes.push_back(point.sample.bytes[category]);
  return {point.operation, point.seconds, where, to_string(event.phase), point.sample.reserved_bytes, std::move(bytes)};
}

struct TreeNode {
  std::string label;
  std::string detail;
  std::size_t parent = 0;
  CategoryBytes bytes;
  std::int64_t total = 0;
  std::int64_t tensors = 0;
};

/// The name's last word, with any numbers that follow it: "mlp" or "layers.3".
std::string short_label(const Module& module) {
  if (module.name.empty()) return module.type;
  const std::size_t letter = module.name.find_last_not_of("0123456789.");
  return letter == std::string::npos ? module.name : module.name.substr(module.name.rfind('.', letter) + 1);
}

/// Node 0 is the whole, and a parent comes before its children.
std::vector<TreeNode> tree_nodes(const Estimate& estimate) {
  const Recording& recording = *estimate.recording;
  std::vector<TreeNode> nodes = {{"all"}, {kOutsideTheModel}};
  const auto node_of = [](Index module) { return static_cast<std::size_t>(std::int64_t{module} + 2); };
  for (const Module& module : recording.modules) {
    nodes.push_back({short_label(module), module.name.empty() ? module.type : module.name + " (" + module.type + ")",
                     module.parent == kNone ? 0 : node_of(module.parent)});
  }
  std::map<std::pair<Index, std::string>, std::size_t> groups;
  for (const LiveBlock& block : blocks_live_after(recording, estimate.memory.peak.event)) {
    const auto [group, is_new] = groups.try_emplace({block.module, describe_tensor(recording, block)}, nodes.size());
    if (is_new) nodes.push_back({group->first.second, recording.source_text(block.source), node_of(block.module)});
    TreeNode& leaf = nodes[group->second];
    leaf.bytes[block.category] += block.allocation->block_bytes;
    leaf.total += block.allocation->block_bytes;
    ++leaf.tensors;
  }
  for (std::size_t index = nodes.size() - 1; index > 0; --index) {
    TreeNode& parent = nodes[nodes[index].parent];
    for (const Category category : kCategories) parent.bytes[category] += nodes[index].bytes[category];
    parent.total += nodes[index].total;
    parent.tensors += nodes[index].tensors;
  }
  return nodes;
}

/// The step of the peak, and the peak's event. A skipped step has no operations, so a whole one like it stands in.
std::pair<Step, std::size_t> step_to_draw(const Estimate& estimate) {
  constexpr double kAlike = 0.99;
  const Recording& recording = *estimate.recording;
  const MemorySummary& memory = estimate.memory;
  const std::optional<std::size_t> place = place_of_step(recording, memory.peak.event);
  if (!place) return {{0, recording.events.size()}, memory.peak.event};
  for (std::size_t other = recording.steps.size(); !recording.steps[*place].is_whole && other-- > 0;) {
    const Step& step = recording.steps[other];
    if (!step.is_whole ||
        static_cast<double>(memory.step_peaks_bytes[other]) < kAlike * static_cast<double>(memory.peak_allocated_bytes))
      continue;
    MemorySample highest;
    sample_memory(recording, step, [&](const MemorySample& each) {
      if (each.allocated_bytes > highest.allocated_bytes) highest = each;
    });
    return {step, highest.highest_event};
  }
  return {recording.steps[*place], memory.peak.event};
}

}  // namespace

Json timeline_chart(const Estimate& estimate) {
  const Recording& recording = *estimate.recording;
  const MemorySummary& memory = estimate.memory;
  const auto [range, peak_event] = step_to_draw(estimate);
  // A first pass finds the length. For a step it also fills the GPU's queue, as the steps before it would.
  Playback playback(estimate, range.begin);
  playback.play_to(range.end);
  Thinner thinner(playback.seconds(), static_cast<double>(playback.operations()), peak_event);
  playback.rewind(range.begin, /*keep_queue=*/memory.peak.step > 0);

  Json phases = Json::array();
  std::optional<Phase> phase;
  std::int64_t operation = 0;
  sample_memory(recording, range, [&](const MemorySample& sample) {
    const TimelinePoint point{sample, operation++, playback.seconds()};
    playback.play_to(sample.event + 1);
    thinner.add(point, playback.seconds());
    const Event& event = recording.events[sample.event];
    const Phase band = event.phase == Phase::recompute ? Phase::backward : event.phase;
    if (event.kind == EventKind::operation && std::exchange(phase, band) != band && phases.size() <= kMostPhaseBands) {
      phases.push_back({point.operation, point.seconds, to_string(band)});
    }
  });
  if (phases.size() > kMostPhaseBands) phases.clear();

  Json points = Json::array();
  std::size_t peak = 0;
  for (const TimelinePoint& point : thinner.finish()) {
    if (point.sample.highest_event <= peak_event) peak = points.size();
    points.push_back(point_json(recording, point));
  }
  return {{"kind", "timeline"},
          {"timed", estimate.time.has_value()},
          {"end", {operation, playback.seconds()}},
          {"peak", peak},
          {"limit", json_or_null(memory.limit_bytes)},
          {"context", memory.context_bytes},
          {"phases", std::move(phases)},
          {"points", std::move(points)}};
}

Json course_chart(const Estimate& estimate) {
  constexpr std::int64_t kFewestSteps = 4;
  const Recording& recording = *estimate.recording;
  if (!recording.course || recording.course->steps < kFewestSteps) return {};
  const Course& course = *recording.course;
  Json points = Json::array();
  for (const CoursePoint& point : course.points)
    points.push_back(
        {point.step, point.seconds, to_string(point.activity), point.allocated_bytes, point.reserved_bytes});
  const auto& failure = recording.out_of_memory;
  return {{"kind", "course"},
          {"steps", course.steps + course.omitted_steps},
          {"limit", json_or_null(estimate.memory.limit_bytes)},
          {"context", estimate.memory.context_bytes},
          {"refused", failure && failure->raised ? Json(failure->requested_bytes) : Json()},
          {"points", std::move(points)}};
}

Json tree_chart(const Estimate& estimate) {
  const std::vector<TreeNode> nodes = tree_nodes(estimate);
  // A parent is no smaller than its children and comes first, so the largest nodes form a tree.
  std::vector<std::size_t> kept(nodes.size());
  std::iota(kept.begin(), kept.end(), 0);
  std::ranges::stable_sort(kept, std::greater(), [&](std::size_t index) { return nodes[index].total; });
  kept.resize(std::min(kept.size(), kMostTreeNodes));
  Json list = Json::array();
  for (const std::size_t index : kept) {
    const TreeNode& node = nodes[index];
    if (node.total == 0) break;
    Json bytes = Json::array();
    for (const Category category : kCategories) bytes.push_back(node.bytes[category]);
    list.push_back({index, index == 0 ? Json() : Json(node.parent), node.label, node.detail, node.tensors, bytes});
  }
  return {{"kind", "tree"}, {"nodes", std::move(list)}};
}

}  // namespace dryfit
