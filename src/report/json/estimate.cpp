// The JSON of an estimate, and of the results that hold estimates.

#include "dryfit/report.h"
#include "report/json/saved_result.h"

namespace dryfit {

DRYFIT_JSON_FIELDS(CategoryBytes, parameters, buffers, gradients, optimizer, inputs, activations, temporaries,
                   workspace)
DRYFIT_JSON_FIELDS(Holder, name, bytes, tensors)
DRYFIT_JSON_FIELDS(TimeShare, name, seconds)
DRYFIT_JSON_FIELDS(SettingChange, name, before, after)

namespace {

Json moment_json(const Moment& moment) {
  return {{"step", moment.step},
          {"phase", to_string(moment.phase)},
          {"operation", moment.operation},
          {"module", moment.module},
          {"source", moment.source}};
}

Json memory_json(const MemorySummary& memory) {
  return {{"peak_allocated_bytes", memory.peak_allocated_bytes},
          {"peak_reserved_bytes", memory.peak_reserved_bytes},
          {"growth_bytes_per_step", memory.growth_bytes_per_step},
          {"forward_peak_bytes", memory.forward_peak_bytes},
          {"saved_for_backward_bytes", json_or_null(memory.saved_for_backward_bytes)},
          {"context_bytes", memory.context_bytes},
          {"needed_bytes", memory.needed_bytes},
          {"limit_bytes", json_or_null(memory.limit_bytes)},
          {"spare_bytes", json_or_null(memory.spare_bytes)},
          {"step_peaks_bytes", memory.step_peaks_bytes},
          {"at_peak_bytes", memory.at_peak_bytes},
          {"peak", moment_json(memory.peak)},
          {"modules", memory.modules},
          {"tensors", memory.tensors},
          {"lines", memory.lines}};
}

Json time_json(const StepTime& time) {
  const auto by_name = [](const std::vector<TimeShare>& shares) {
    Json object = Json::object();
    for (const TimeShare& share : shares) object[share.name] = share.seconds;
    return object;
  };
  return {{"step_seconds", time.step_seconds},
          {"low_seconds", time.low_seconds},
          {"high_seconds", time.high_seconds},
          {"checked_share", time.checked_share},
          {"samples_per_second", json_or_null(time.samples_per_second)},
          {"tokens_per_second", json_or_null(time.tokens_per_second)},
          {"flop_utilization", time.flop_utilization},
          {"communication_seconds", time.communication_seconds},
          {"exposed_communication_seconds", time.exposed_communication_seconds},
          {"weight_gradient_seconds", time.weight_gradient_seconds},
          {"bound", time.bound},
          {"bound_seconds", by_name(time.bounds)},
          {"phase_seconds", by_name(time.phases)},
          {"modules", time.modules},
          {"operations", time.operations}};
}

Json model_json(const ModelSummary& model) {
  Json layers = Json::array();
  for (const Layer& layer : model.layers) {
    layers.push_back({{"name", layer.name},
                      {"type", layer.type},
                      {"calls", layer.calls},
                      {"parameters", layer.parameters},
                      {"activation_elements", layer.activation_elements},
                      {"at_peak_bytes", layer.at_peak_bytes},
                      {"forward_flops", json_count(layer.forward_flops)},
                      {"backward_flops", json_count(layer.backward_flops)},
                      {"seconds", layer.seconds}});
  }
  return {{"parameters", model.parameters},
          {"trainable_parameters", model.trainable_parameters},
          {"activation_elements", model.activation_elements},
          {"layers", std::move(layers)}};
}

Json versions_json(const Recording& recording) {
  return {{"dryfit", recording.dryfit_version}, {"torch", recording.torch_version}};
}

Json estimate_to_json(const Estimate& estimate) {
  const Recording& recording = *estimate.recording;
  Json object = {{"schema", kJsonSchema},
                 {"title", recording.title},
                 {"gpu", recording.gpu.name},
                 {"settings", settings_json(recording.settings)},
                 {"versions", versions_json(recording)},
                 {"fits", estimate.fits},
                 {"verdict", verdict_of(estimate)},
                 {"cut_short", recording.cut_short},
                 {"out_of_memory", estimate.out_of_memory ? moment_json(*estimate.out_of_memory) : Json()},
                 {"warnings", estimate.warnings},
                 {"assumptions", estimate.assumptions},
                 {"memory", memory_json(estimate.memory)},
                 {"flops",
                  {{"forward", json_count(estimate.flops.forward)},
                   {"backward", json_count(estimate.flops.backward)},
                   {"recomputed", json_count(estimate.flops.recomputed)}}},
                 {"time", estimate.time ? time_json(*estimate.time) : Json()},
                 {"why_no_time", estimate.time ? Json() : Json(estimate.why_no_time)},
                 {"model", model_json(estimate.model)}};
  if (recording.files) object["files"] = files_json(*recording.files);
  return object;
}

Json changes_json(const std::vector<MemoryChange>& changes) {
  Json list = Json::array();
  for (const MemoryChange& change : changes) {
    list.push_back({{"name", change.name},
                    {"before_bytes", change.before_bytes},
                    {"after_bytes", change.after_bytes},
                    {"change_bytes", change.change_bytes()}});
  }
  return list;
}

constexpr std::array kGoalNames = {"largest_batch", "longest_seq", "plans", "fewest_gpus"};

/// An estimate's object without its long lists; null for none.
Json brief_json(const std::optional<Estimate>& estimate) {
  if (!estimate) return nullptr;
  Json whole = estimate_to_json(*estimate);
  for (const char* key : {"schema", "title", "gpu", "versions"}) whole.erase(key);
  for (const char* key : {"modules", "tensors", "lines"}) whole["memory"].erase(key);
  whole["model"].erase("layers");
  if (estimate->time) {
    for (const char* key : {"modules", "operations"}) whole["time"].erase(key);
  }
  return whole;
}

Json plans_json(const std::vector<Plan>& plans) {
  Json list = Json::array();
  for (const Plan& plan : plans) {
    list.push_back({{"kinds", plan.kinds},
                    {"changes", plan.changes},
                    {"peak_allocated_bytes", plan.estimate.memory.peak_allocated_bytes},
                    {"peak_reserved_bytes", plan.estimate.memory.peak_reserved_bytes},
                    {"step_seconds", json_or_null(plan.step_seconds)},
                    {"samples_per_second", json_or_null(plan.samples_per_second)},
                    {"tokens_per_second", json_or_null(plan.tokens_per_second)},
                    {"arguments", plan.arguments},
                    {"code", plan.code()},
                    {"setup_code", plan.setup_code},
                    {"step_code", plan.step_code},
                    {"notes", plan.notes},
                    {"estimate", brief_json(plan.estimate)}});
  }
  return list;
}

Json fit_json(const Fit& fit) {
  return {{"schema", kJsonSchema},
          {"title", fit.title},
          {"gpu", fit.gpu},
          {"versions", fit.estimate ? versions_json(*fit.estimate->recording) : Json()},
          {"goal", kGoalNames.at(static_cast<std::size_t>(fit.goal))},
          {"batch", fit.batch},
          {"seq", json_or_null(fit.seq)},
          {"fits", fit.estimate && fit.estimate->fits},
          {"estimate", brief_json(fit.estimate)},
          {"next", brief_json(fit.next)},
          {"plans", plans_json(fit.plans)},
          {"training_changes", plans_json(fit.training_changes)},
          {"sharding_plan", fit.sharding_plan ? plans_json({*fit.sharding_plan})[0] : Json()},
          {"world_size", fit.world_size},
          {"obstacle", fit.obstacle.empty() ? Json() : Json(fit.obstacle)},
          {"notes", fit.notes},
          {"runs", fit.runs}};
}

}  // namespace

std::string to_json(const Estimate& estimate) { return dump_json(estimate_to_json(estimate)); }

std::string to_json(const Comparison& comparison) {
  return dump_json({{"schema", kJsonSchema},
                    {"passed", comparison.passed},
                    {"complete", comparison.complete},
                    {"growth_bytes", comparison.growth_bytes},
                    {"allowed_bytes", json_or_null(comparison.allowed_bytes)},
                    {"settings", comparison.settings},
                    {"categories", changes_json(comparison.categories)},
                    {"modules", changes_json(comparison.modules)},
                    {"tensors", changes_json(comparison.tensors)},
                    {"notes", comparison.notes},
                    {"before", estimate_to_json(comparison.before)},
                    {"after", estimate_to_json(comparison.after)}});
}

std::string to_json(const CaseComparison& comparison) {
  Json rows = Json::array();
  for (const auto& [name, estimate, reason] : comparison.rows) {
    Json row = {{"case", name}, {"skipped", json_or_null(reason)}};
    if (estimate) row.update(estimate_to_json(*estimate));
    rows.push_back(std::move(row));
  }
  return dump_json({{"schema", kJsonSchema}, {"title", comparison.model}, {"rows", std::move(rows)}});
}

std::string to_json(const Fit& fit) { return dump_json(fit_json(fit)); }

std::string to_json(const std::vector<Fit>& fits) {
  Json rows = Json::array();
  for (const Fit& fit : fits) rows.push_back(fit_json(fit));
  return dump_json({{"schema", kJsonSchema}, {"gpus", std::move(rows)}});
}

}  // namespace dryfit
