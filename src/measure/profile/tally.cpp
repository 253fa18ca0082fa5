#include "measure/profile/tally.h"

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "dryfit/scope.h"

namespace dryfit::profiling {
namespace {

constexpr double kSecondsPerNanosecond = 1e-9;

/// One call, whose figures are its own alone.
struct Node {
  ProfiledOperation call;
  Node* parent = nullptr;
  std::uint64_t end = 0;
  std::int64_t children = 0;
  std::int64_t heirs = 0;  ///< The children that continue its work, and so share its FLOPs.
  std::int64_t gpu_allocated_bytes = 0;
  std::int64_t gpu_freed_bytes = 0;
  double flops = 0;      ///< Its own, or its share of its parent's.
  bool counted = false;  ///< It, or a call around it, has FLOPs.
  bool repeats_parent = false;
};

struct Range {
  std::string name;
  std::uint64_t end = 0;
};

/// What is open on one thread.
struct Thread {
  std::vector<Node*> calls;
  std::vector<Range> modules;
  std::vector<Range> functions;

  void close_before(std::uint64_t time) {
    while (!calls.empty() && calls.back()->end <= time) calls.pop_back();
    for (auto* ranges : {&modules, &functions}) {
      while (!ranges->empty() && ranges->back().end <= time) ranges->pop_back();
    }
  }
};

// A convolution, or fused attention on a GPU, passes through several calls of its own family.
bool is_heir(const Node& node) {
  const auto both_name = [&](std::string_view family) {
    return node.call.name.find(family) != std::string::npos && node.parent->call.name.find(family) != std::string::npos;
  };
  return node.parent != nullptr && (both_name("conv") || both_name("attention"));
}

bool is_bookkeeping(std::string_view name) {
  return name.starts_with(kStepMark) || name.starts_with("profiler::_record_function_") || name == "aten::is_leaf" ||
         name == "aten::output_nr" || name == "aten::_version";
}

bool is_users_function(std::string_view name) {
  const auto in_package = [&](const std::string& folder) {
    return name.starts_with(folder) || name.find("/" + folder) != std::string_view::npos;
  };
  return name.find("): ") != std::string_view::npos && !in_package("torch/") && !in_package("dryfit/_") &&
         !name.starts_with("<frozen") && !name.starts_with("contextlib.py");
}

double seconds_of(const TraceEvent& event) {
  return static_cast<double>(event.end_ns - event.start_ns) * kSecondsPerNanosecond;
}

/// Nests events. It must be given the host's in the order of their starts, and then the kernels.
class Forest {
 public:
  void add(const TraceEvent& event) {
    using enum TraceEvent::Kind;
    if (event.kind == kernel) return add_kernel(event);
    if (event.kind == host_memory || event.kind == gpu_memory) return add_memory(event);
    const std::string& name = event.name;
    Thread& thread = thread_at(event);
    if (event.kind == python_call) {
      if (is_users_function(name)) thread.functions.push_back({name, event.end_ns});
    } else if (name.starts_with(kModuleMark)) {
      thread.modules.push_back({name.substr(kModuleMark.size()), event.end_ns});
    } else if (name.starts_with(kPhaseMark)) {
      phase_ = {name.substr(kPhaseMark.size()), event.end_ns};
    } else if (!is_bookkeeping(name)) {
      add_call(event, thread);
    }
  }

  /// A parent comes before its children.
  std::deque<Node>& nodes() { return nodes_; }

 private:
  Thread& thread_at(const TraceEvent& event) {
    Thread& thread = threads_[event.thread];
    thread.close_before(event.start_ns);
    return thread;
  }

  void add_memory(const TraceEvent& event) {
    const Thread& thread = thread_at(event);
    if (thread.calls.empty()) return;
    Node& node = *thread.calls.back();
    if (event.kind == TraceEvent::Kind::host_memory) {
      (event.bytes > 0 ? node.call.allocated_bytes : node.call.freed_bytes) += std::abs(event.bytes);
    } else {
      (event.bytes > 0 ? node.gpu_allocated_bytes : node.gpu_freed_bytes) += std::abs(event.bytes);
    }
  }

  // A range on the GPU that has its launcher's own name is a copy of an annotation, not a kernel.
  void add_kernel(const TraceEvent& event) {
    const auto launcher = by_correlation_.find(event.correlation);
    if (launcher == by_correlation_.end() || launcher->second->call.name == event.name) return;
    launcher->second->call.device_seconds += seconds_of(event);
  }

  void add_call(const TraceEvent& event, Thread& thread) {
    Node& node = nodes_.emplace_back(
        Node{.call = {.name = event.name, .shapes = event.shapes, .calls = 1}, .end = event.end_ns});
    node.call.total_seconds = seconds_of(event);
    by_correlation_[event.correlation] = &node;
    if (event.nests) {
      while (!thread.calls.empty() && thread.calls.back()->end < node.end) thread.calls.pop_back();
      node.call.self_seconds = node.call.total_seconds;
      if (!thread.calls.empty()) adopt(*thread.calls.back(), node);
      thread.calls.push_back(&node);
    }
    if (!node.counted) node.flops = event.flops;
    node.counted |= node.flops > 0;
    place(event, thread, node);
  }

  static void adopt(Node& parent, Node& child) {
    child.parent = &parent;
    child.counted = parent.counted;
    parent.call.self_seconds -= child.call.total_seconds;
    ++parent.children;
    if (is_heir(child)) ++parent.heirs;
  }

  void place(const TraceEvent& event, const Thread& thread, Node& node) {
    ProfiledOperation& call = node.call;
    const bool starts_backward = call.name.starts_with("autograd::engine::evaluate_function");
    if (starts_backward) {
      call.phase = "backward";
    } else if (call.name.starts_with("Optimizer.")) {
      call.phase = "optimizer";
    } else if (call.name.starts_with("enumerate(DataLoader)")) {
      call.phase = "other";
    } else if (node.parent != nullptr && node.parent->call.phase != "forward") {
      call.phase = node.parent->call.phase;
    } else {
      call.phase = event.start_ns < phase_.end ? phase_.name : "forward";
    }
    if (const auto caller = std::ranges::find_if(event.stack, is_users_function); caller != event.stack.end())
      call.function = *caller;
    if (!thread.functions.empty()) call.function = thread.functions.back().name;
    if (node.parent != nullptr) call.module = node.parent->call.module;
    if (!thread.modules.empty()) call.module = thread.modules.back().name;
    // Of the calls that share a sequence number, the last is the one that made autograd's node.
    if (starts_backward) {
      call.module = forward_modules_[{event.forward_thread, event.sequence}];
    } else if (event.sequence >= 0 && event.forward_thread == 0) {
      forward_modules_[{event.thread, event.sequence}] = call.module;
    }
  }

  std::deque<Node> nodes_;
  std::unordered_map<std::uint64_t, Thread> threads_;
  std::unordered_map<std::uint64_t, Node*> by_correlation_;
  std::map<std::pair<std::uint64_t, std::int64_t>, std::string> forward_modules_;
  Range phase_;
};

// A call hands its FLOPs down to the innermost call of its family, which launches the kernels and so has the time.
void hand_down_flops(Node& node) {
  if (is_heir(node)) node.flops += node.parent->flops / static_cast<double>(node.parent->heirs);
  if (node.heirs == 0) node.call.flops = node.flops;
}

}  // namespace

void Tally::add(std::vector<TraceEvent> events) {
  // Kernels come last, because the GPU's clock can put one before the call that launched it.
  std::ranges::stable_sort(events, {}, [](const TraceEvent& event) {
    return std::tuple(event.kind == TraceEvent::Kind::kernel, event.start_ns, ~event.end_ns);
  });
  Forest forest;
  for (const TraceEvent& event : events) forest.add(event);

  for (Node& node : forest.nodes()) {
    hand_down_flops(node);
    // An only child with its parent's name is the same call, sent on to another overload.
    node.repeats_parent =
        node.parent != nullptr && node.parent->children == 1 && node.parent->call.name == node.call.name;
    const Node* owner = &node;
    while (owner->repeats_parent) owner = owner->parent;
    const ProfiledOperation& key = owner->call;
    Entry& sums = entries_[{key.name, key.phase, key.shapes, key.module, key.function}];
    ProfiledOperation& entry = sums.operation;
    if (entry.calls == 0) entry = {key.name, key.phase, key.shapes, key.module, key.function};
    if (!node.repeats_parent) {
      ++entry.calls;
      entry.total_seconds += node.call.total_seconds;
    }
    entry.self_seconds += node.call.self_seconds;
    entry.device_seconds += node.call.device_seconds;
    entry.allocated_bytes += node.call.allocated_bytes;
    entry.freed_bytes += node.call.freed_bytes;
    entry.flops += node.call.flops;
    sums.gpu_allocated_bytes += node.gpu_allocated_bytes;
    sums.gpu_freed_bytes += node.gpu_freed_bytes;
  }
}

bool Tally::has_kernels() const {
  return std::ranges::any_of(entries_, [](const auto& entry) { return entry.second.operation.device_seconds > 0; });
}

std::vector<ProfiledOperation> Tally::entries(bool gpu_memory) const {
  std::vector<ProfiledOperation> list;
  list.reserve(entries_.size());
  for (const auto& [key, entry] : entries_) {
    ProfiledOperation& operation = list.emplace_back(entry.operation);
    if (!gpu_memory) continue;
    operation.allocated_bytes = entry.gpu_allocated_bytes;
    operation.freed_bytes = entry.gpu_freed_bytes;
  }
  return list;
}

}  // namespace dryfit::profiling
