#include "measure/profile/trace_event.h"

#include "dryfit/units.h"
#include "measure/profile/profiled_flops.h"

namespace dryfit::profiling {
namespace {

std::optional<TraceEvent::Kind> kind_of(const Event& event, std::string_view name) {
  using enum TraceEvent::Kind;
  const bool on_host = event.deviceType() == c10::kCPU;
  if (name == "[memory]") return on_host ? host_memory : gpu_memory;
  if (!on_host) return kernel;
  if (event.isPythonFunction()) return python_call;
  // These are Kineto's CPU_OP and USER_ANNOTATION. Its header is not on the include path of every build.
  return event.activityType() <= 1 ? std::optional(operation) : std::nullopt;
}

void add_arguments(TraceEvent& operation, const Event& event) {
  for (const std::vector<std::int64_t>& shape : event.shapes()) {
    if (!shape.empty()) operation.shapes += (operation.shapes.empty() ? "" : ", ") + format_shape(shape);
  }
  operation.flops = flops_of(operation.name, event);
  operation.nests = !event.isAsync() && event.startThreadId() == event.endThreadId();
  operation.stack = event.stack().vec();
  operation.sequence = event.sequenceNr();
  operation.forward_thread = event.fwdThreadId();
}

}  // namespace

std::vector<TraceEvent> read_events(const std::vector<Event>& events) {
  using enum TraceEvent::Kind;
  std::vector<TraceEvent> read;
  read.reserve(events.size());
  for (const Event& event : events) {
    std::string name = event.name();
    const auto kind = kind_of(event, name);
    if (!kind) continue;
    TraceEvent& made = read.emplace_back(
        TraceEvent{*kind, std::move(name), event.startNs(), event.endNs(),
                   kind == kernel ? event.linkedCorrelationId() : event.correlationId(), event.startThreadId()});
    if (kind == host_memory || kind == gpu_memory) made.bytes = event.nBytes();
    if (kind == operation) add_arguments(made, event);
  }
  return read;
}

}  // namespace dryfit::profiling
