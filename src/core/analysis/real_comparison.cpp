#include "core/analysis/real_comparison.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/analysis/analysis.h"
#include "core/timing/clock.h"

namespace dryfit {
namespace {

// The profiler names the innermost operation, which for a convolution is cuDNN's own.
std::string common_name(std::string_view name) {
  for (const std::string_view prefix : {"aten::", "cudnn_", "_"}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  return std::string(name);
}

std::vector<ComparedFigure> compare_operations(const Recording& recording, const RealRun& real) {
  std::map<std::string, ComparedFigure> by_name;
  for (const auto& [name, seconds] : real.operation_seconds) {
    std::optional<double>& sum = by_name[common_name(name)].real;
    sum = sum.value_or(0) + seconds;
  }
  Clock clock(recording, {});
  for (const Event& event : events_of(recording, recording.steady_step())) {
    const double seconds = clock.advance(event).work_seconds;
    if (event.kind != EventKind::operation) continue;
    std::optional<double>& sum = by_name[common_name(recording.signatures[event.subject].name)].predicted;
    sum = sum.value_or(0) + seconds;
  }
  std::vector<ComparedFigure> operations;
  double other_real = 0;
  double other_predicted = 0;
  for (const auto& [name, figure] : by_name) {
    if (figure.real && figure.predicted) {
      operations.push_back({name, figure.real, figure.predicted});
    } else {
      other_real += figure.real.value_or(0);
      other_predicted += figure.predicted.value_or(0);
    }
  }
  std::ranges::stable_sort(operations, std::greater(), [](const ComparedFigure& figure) {
    return std::abs(figure.predicted.value_or(0) - figure.real.value_or(0));
  });
  if (other_real + other_predicted > 0) operations.push_back({"(named by one side only)", other_real, other_predicted});
  return operations;
}

}  // namespace

RealComparison compare_with_real_run(const Estimate& estimate, const RealRun& real) {
  const auto bytes = [](const char* name, std::int64_t measured, std::int64_t predicted) {
    return ComparedFigure{name, static_cast<double>(measured), static_cast<double>(predicted)};
  };
  const MemorySummary& memory = estimate.memory;
  RealComparison result{
      .memory = {bytes("peak_allocated_bytes", real.peak_allocated_bytes, memory.peak_allocated_bytes),
                 bytes("peak_reserved_bytes", real.peak_reserved_bytes, memory.peak_reserved_bytes),
                 bytes("context_bytes", real.context_bytes, memory.context_bytes)},
      .step_seconds = {.name = "step_seconds"}};
  if (std::vector<double> steps = real.step_seconds; !steps.empty()) {
    std::ranges::sort(steps);
    result.step_seconds.real = (steps[(steps.size() - 1) / 2] + steps[steps.size() / 2]) / 2;
  }
  if (!estimate.time) return result;
  result.step_seconds.predicted = estimate.time->step_seconds;
  if (!real.operation_seconds.empty()) result.operations = compare_operations(*estimate.recording, real);
  return result;
}

}  // namespace dryfit
