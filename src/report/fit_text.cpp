#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "dryfit/fit.h"
#include "dryfit/units.h"
#include "report/estimate_wording.h"
#include "report/table.h"

namespace dryfit {
namespace {

const char* varied_name(const Fit& fit) {
  if (fit.goal == FitGoal::fewest_gpus) return "GPUs";
  return fit.goal == FitGoal::longest_seq ? "seq" : "batch";
}

std::int64_t varied_size(const Fit& fit) {
  if (fit.goal == FitGoal::fewest_gpus) return fit.world_size;
  return fit.goal == FitGoal::longest_seq ? fit.seq.value_or(0) : fit.batch;
}

std::string plan_figures(const Plan& plan) {
  const MemorySummary& memory = plan.estimate.memory;
  std::string text = fmt::format("Peak {} allocated, {} to spare.", format_bytes(memory.peak_allocated_bytes),
                                 format_bytes(memory.spare_bytes.value_or(0)));
  if (plan.step_seconds && plan.estimate.time && plan.estimate.time->step_seconds > 0) {
    const StepTime& time = *plan.estimate.time;
    const double scale = *plan.step_seconds / time.step_seconds;
    text = fmt::format("About {} a step ({} to {}). {}", format_seconds(*plan.step_seconds),
                       format_seconds(scale * time.low_seconds), format_seconds(scale * time.high_seconds), text);
  }
  const std::vector<std::string> sentences = verdict(plan.estimate);
  for (std::size_t index = 1; index < sentences.size(); ++index) text += " " + sentences[index];
  for (const std::string& note : plan.notes) text += " " + note;
  return text;
}

std::string plans_text(std::string_view title, const std::vector<Plan>& plans, int& number) {
  if (plans.empty()) return "";
  std::string text = fmt::format("\n{}\n", title);
  for (const Plan& plan : plans) {
    const std::string lead = fmt::format("{:2}. ", ++number);
    text += "\n" + wrap(lead, join(plan.changes, " + ")) + wrap("    ", plan_figures(plan));
    text += "    As options: " + printable(join(plan.arguments, " ")) + "\n";
    for (const std::string& line : split(plan.code(), '\n')) {
      if (!line.empty()) text += "        " + printable(line) + "\n";
    }
  }
  return text;
}

std::string size_answer(const Fit& fit) {
  if (fit.goal == FitGoal::fewest_gpus) {
    return fit.world_size == 0 ? "No number of GPUs holds it. " + fit.obstacle
                               : fmt::format("The fewest GPUs that hold it: {}.", format_count(fit.world_size));
  }
  const bool is_seq = fit.goal == FitGoal::longest_seq;
  if (varied_size(fit) == 0) return fmt::format("No {} fits as it is.", is_seq ? "sequence" : "batch");
  std::string text = is_seq
                         ? fmt::format("The longest sequence that fits is {} tokens.", format_count(varied_size(fit)))
                         : fmt::format("The largest batch that fits is {}.", format_count(fit.batch));
  if (!fit.next) return text + " " + fit.obstacle;
  return text + fmt::format(" {} was run too, and misses by {}.", format_count(varied_size(fit) + 1),
                            format_bytes(-fit.next->memory.spare_bytes.value_or(0)));
}

std::vector<std::string> table_row(const Fit& fit) {
  const std::string size = fit.goal == FitGoal::plans ? "" : format_count(varied_size(fit));
  if (!fit.estimate) return {fit.gpu, "", "", "", "", "", "", fit.obstacle};
  const std::string memory = format_bytes(fit.estimate->memory.limit_bytes.value_or(0));
  if (!fit.estimate->fits && fit.plans.empty()) return {fit.gpu, memory, size, "", "", "", "", "no plan fits"};
  const Plan* plan = fit.plans.empty() ? nullptr : fit.plans.data();
  const Estimate& run = plan != nullptr ? plan->estimate : *fit.estimate;
  std::vector<std::string> row = {fit.gpu, memory, size, format_bytes(run.memory.peak_allocated_bytes), "", "", ""};
  if (run.time && run.time->step_seconds > 0) {
    const double seconds = plan != nullptr ? plan->step_seconds.value_or(0) : run.time->step_seconds;
    const double scale = seconds / run.time->step_seconds;
    row[4] = format_seconds(seconds);
    row[5] = fmt::format("{} to {}", format_seconds(scale * run.time->low_seconds),
                         format_seconds(scale * run.time->high_seconds));
    const auto rate_of = [](const auto& step) {
      return step.tokens_per_second.value_or(step.samples_per_second.value_or(0));
    };
    const double rate = plan != nullptr ? rate_of(*plan) : rate_of(*run.time);
    if (rate > 0) row[6] = format_rate(rate);
  }
  if (plan != nullptr) row.push_back(plan->changes.empty() ? "fits as it is" : join(plan->changes, " + "));
  if (plan == nullptr && !fit.next && fit.goal != FitGoal::fewest_gpus) row.emplace_back("the model's own limit");
  return row;
}

}  // namespace

std::string Plan::code() const { return setup_code + (step_code.empty() ? "" : "# Each step:\n" + step_code); }

std::string to_text(const Fit& fit) {
  if (!fit.estimate) return wrap("", fit.obstacle);
  const Estimate& estimate = *fit.estimate;
  std::string text = wrap("", heading(*estimate.recording)) + "\n";
  if (fit.goal != FitGoal::plans) text += wrap("", size_answer(fit));
  for (const std::string& sentence : verdict(estimate)) text += wrap("", sentence);
  if (estimate.fits || fit.goal == FitGoal::fewest_gpus)
    return text + wrap("", time_sentences(estimate)) + assumptions_text(estimate.assumptions);
  if (fit.plans.empty()) text += "\n" + wrap("", "Nothing fits that leaves the training as it is. " + fit.obstacle);
  int number = 0;
  text += plans_text("Plans that leave the training as it is, fastest first", fit.plans, number);
  text += plans_text("Plans that change the training", fit.training_changes, number);
  if (fit.sharding_plan) text += plans_text("With more GPUs", {*fit.sharding_plan}, number);
  if (number == 0) {
    text += wrap("",
                 "No change to the training fits either. It needs a larger card (see --gpu all), or several (see "
                 "--vary world-size).");
  } else {
    text += "\n" + wrap("", "The code uses your own model, lr, batches (an iterator) and compute_loss.");
  }
  for (const std::string& note : fit.notes) text += wrap("", note);
  return text + assumptions_text(estimate.assumptions);
}

std::string to_text(const std::vector<Fit>& fits) {
  const auto first = std::ranges::find_if(fits, [](const Fit& fit) { return fit.estimate.has_value(); });
  if (first == fits.end()) return "";
  const bool has_sizes = first->goal != FitGoal::plans;
  Settings settings = first->estimate->recording->settings;
  std::erase_if(settings, [&](const auto& setting) { return has_sizes && setting.first == varied_name(*first); });
  Table table("lrrrrrrl");
  table.add({"GPU", "memory", has_sizes ? varied_name(*first) : "", "peak", "step", "likely",
             first->estimate->recording->tokens_per_step > 0 ? "tokens/s" : "samples/s", ""});
  for (const Fit& fit : fits) table.add(table_row(fit));
  return wrap("", fmt::format("{} on every GPU: {}", first->title, settings_text(settings))) + "\n" + table.text() +
         "\n" + wrap("", "Name one with --gpu to see its assumptions, and all of its plans with their code.");
}

}  // namespace dryfit
