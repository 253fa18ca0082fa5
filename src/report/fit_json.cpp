#include "base/json.h"
#include "dryfit/fit.h"
#include "report/estimate_json.h"

namespace dryfit {
namespace {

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

std::string to_json(const Fit& fit) { return dump_json(fit_json(fit)); }

std::string to_json(const std::vector<Fit>& fits) {
  Json rows = Json::array();
  for (const Fit& fit : fits) rows.push_back(fit_json(fit));
  return dump_json({{"schema", kJsonSchema}, {"gpus", std::move(rows)}});
}

}  // namespace dryfit
