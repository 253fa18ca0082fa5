// The JSON of an estimate, and of the results that hold estimates.

#include "core/analysis/real_comparison.h"
#include "dryfit/report.h"
#include "report/json/fields.h"

namespace dryfit {

DRYFIT_JSON_TYPE(CategoryBytes, parameters, buffers, gradients, optimizer, inputs, activations, temporaries, workspace)
DRYFIT_JSON_TYPE(Holder, name, bytes, tensors)
DRYFIT_JSON_TYPE(HostMemory, peak_bytes, pinned_bytes, steps_peak_bytes)
DRYFIT_JSON_TYPE(Finding, kind, bytes, source, advice)
DRYFIT_JSON_TYPE(TimeShare, name, seconds)
DRYFIT_JSON_TYPE(SettingChange, name, before, after)
DRYFIT_JSON_TYPE(Layer, name, type, calls, parameters, activation_elements, at_peak_bytes, forward_flops,
                 backward_flops, seconds)

void to_json(Json& object, const Moment& moment) {
  object = merged({DRYFIT_JSON_OF(moment, step, operation, module, source), {{"phase", to_string(moment.phase)}}});
}

void to_json(Json& object, const MemberSummary& member) {
  object = DRYFIT_JSON_OF(member, rank, alike_ranks, device, verdict, peak_allocated_bytes, peak_reserved_bytes,
                          spare_bytes, at_peak_bytes, bubble_seconds);
}

void to_json(Json& object, const MemoryChange& change) {
  object = merged({DRYFIT_JSON_OF(change, name, before_bytes, after_bytes), {{"change_bytes", change.change_bytes()}}});
}

namespace {

Json time_json(const StepTime& time) {
  Json object =
      DRYFIT_JSON_OF(time, step_seconds, low_seconds, high_seconds, checked_share, samples_per_second,
                     tokens_per_second, flop_utilization, communication_seconds, exposed_communication_seconds,
                     weight_gradient_seconds, bubble_seconds, bound, modules, operations);
  for (const char* key : {"bound_seconds", "phase_seconds"}) object[key] = Json::object();
  for (const TimeShare& share : time.bounds) object["bound_seconds"][share.name] = share.seconds;
  for (const TimeShare& share : time.phases) object["phase_seconds"][share.name] = share.seconds;
  return object;
}

Json versions_json(const Recording& recording) {
  return {{"dryfit", recording.dryfit_version}, {"torch", recording.torch_version}};
}

Json check_json(const Estimate& estimate, const RealRun& real) {
  const RealComparison comparison = compare_with_real_run(estimate, real);
  const auto both = [](const ComparedFigure& figure) {
    return Json{{"real", figure.real ? json_count(*figure.real) : Json()},
                {"predicted", figure.predicted ? json_count(*figure.predicted) : Json()}};
  };
  Json object = {
      {"machine", settings_json(real.machine)}, {"steps", real.steps}, {"failure", text_or_null(real.failure)}};
  for (const ComparedFigure& figure : comparison.memory) object[figure.name] = both(figure);
  object["step_seconds"] = both(comparison.step_seconds);
  object["step_seconds"]["real_samples"] = real.step_seconds;
  object["operations"] = Json::array();
  for (const ComparedFigure& figure : comparison.operations) {
    object["operations"].push_back({{"name", figure.name}, {"seconds", both(figure)}});
  }
  return object;
}

Json estimate_to_json(const Estimate& estimate) {
  const Recording& recording = *estimate.recording;
  const Json memory = DRYFIT_JSON_OF(estimate.memory, peak_allocated_bytes, peak_reserved_bytes, growth_bytes_per_step,
                                     forward_peak_bytes, saved_for_backward_bytes, context_bytes, needed_bytes,
                                     limit_bytes, spare_bytes, step_peaks_bytes, at_peak_bytes, peak, modules, tensors,
                                     lines, projected_bytes, least_card_bytes);
  Json object = {
      {"schema", kJsonSchema},
      {"title", recording.title},
      {"gpu", recording.gpu.name},
      {"settings", settings_json(recording.settings)},
      {"versions", versions_json(recording)},
      {"fits", estimate.fits},
      {"verdict", verdict_of(estimate)},
      {"cut_short", recording.cut_short},
      {"out_of_memory", json_or_null(estimate.out_of_memory)},
      {"warnings", estimate.warnings},
      {"covered", text_or_null(estimate.covered)},
      {"projection", text_or_null(estimate.projection)},
      {"findings", estimate.findings},
      {"assumptions", estimate.assumptions},
      {"memory", memory},
      {"host", json_or_null(estimate.host)},
      {"flops",
       {{"forward", json_count(estimate.flops.forward)},
        {"backward", json_count(estimate.flops.backward)},
        {"recomputed", json_count(estimate.flops.recomputed)}}},
      {"time", estimate.time ? time_json(*estimate.time) : Json()},
      {"ranks", ranks_of(estimate)},
      {"devices", devices_of(estimate)},
      {"why_no_time", estimate.time ? Json() : Json(estimate.why_no_time)},
      {"model", DRYFIT_JSON_OF(estimate.model, parameters, trainable_parameters, activation_elements, layers)}};
  if (recording.real_run) object["check"] = check_json(estimate, *recording.real_run);
  if (recording.files) object["files"] = files_json(*recording.files);
  return object;
}

constexpr std::array kGoalNames = {"largest_batch", "longest_seq", "plans", "fewest_gpus"};

/// An estimate's object without its long lists; null for none.
Json brief_json(const std::optional<Estimate>& estimate) {
  if (!estimate) return nullptr;
  Json whole = estimate_to_json(*estimate);
  for (const char* key : {"schema", "title", "gpu", "versions", "ranks", "devices"}) whole.erase(key);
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
    list.push_back(merged({DRYFIT_JSON_OF(plan, kinds, changes, step_seconds, samples_per_second, tokens_per_second,
                                          arguments, setup_code, step_code, notes),
                           DRYFIT_JSON_OF(plan.estimate.memory, peak_allocated_bytes, peak_reserved_bytes),
                           {{"code", plan.code()}, {"estimate", brief_json(plan.estimate)}}}));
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
          {"obstacle", text_or_null(fit.obstacle)},
          {"notes", fit.notes},
          {"runs", fit.runs}};
}

}  // namespace

std::string to_json(const Estimate& estimate) { return dump_json(estimate_to_json(estimate)); }

std::string to_json(const Comparison& comparison) {
  return dump_json(
      merged({{{"schema", kJsonSchema}},
              DRYFIT_JSON_OF(comparison, passed, complete, growth_bytes, allowed_bytes, settings, categories, modules,
                             tensors, notes),
              {{"before", estimate_to_json(comparison.before)}, {"after", estimate_to_json(comparison.after)}}}));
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

std::string to_json(const Cheapest& cheapest) {
  Json set_ups = Json::array();
  for (const SetUp& each : cheapest.set_ups) {
    set_ups.push_back(merged(
        {DRYFIT_JSON_OF(each, gpu, world_size, parallel, checkpoint, micro_batch, accumulate, batch, step_seconds,
                        hours, low_hours, high_hours, gpu_hours, cost, currency, arguments, command, notes),
         {{"estimate", brief_json(each.estimate)}}}));
  }
  Json left_out = Json::array();
  for (const LeftOutGpu& each : cheapest.left_out) left_out.push_back(DRYFIT_JSON_OF(each, gpu, reason));
  return dump_json(
      merged({{{"schema", kJsonSchema}},
              DRYFIT_JSON_OF(cheapest, title, tokens, samples, notes, runs),
              {{"versions", set_ups.empty() ? Json() : versions_json(*cheapest.set_ups[0].estimate.recording)},
               {"set_ups", set_ups},
               {"left_out", left_out}}}));
}

std::string to_json(const Fit& fit) { return dump_json(fit_json(fit)); }

std::string to_json(const std::vector<Fit>& fits) {
  Json rows = Json::array();
  for (const Fit& fit : fits) rows.push_back(fit_json(fit));
  return dump_json({{"schema", kJsonSchema}, {"gpus", std::move(rows)}});
}

}  // namespace dryfit
