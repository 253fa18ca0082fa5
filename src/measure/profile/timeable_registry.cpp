#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>

#include <map>

#include "base/text.h"
#include "core/options/option_table.h"
#include "dryfit/error.h"
#include "dryfit/registry.h"
#include "dryfit/timeable.h"
#include "measure/failure.h"
#include "measure/real_machine.h"
#include "workload/random_state.h"
#include "workload/training_step.h"

namespace dryfit {
namespace {

/// The step that `estimate` predicts, run for real.
class ModelTimeable final : public TrainingTimeable {
 public:
  ModelTimeable(std::shared_ptr<const Workload> workload, const ProfileOptions& options)
      : TrainingTimeable(options.param_scale),
        workload_(std::move(workload)),
        options_(options.step),
        device_(find_real_device(options.device)) {
    validate(options_);
    refuse_other_options(CommandName::profile, {options_});
    name = workload_->name();
    options_.batch = scaled(options_.batch);
  }

  void set_up() override {
    model_ = prepare_model(*workload_, options_, device_);
    step_.emplace(*model_, options_, device_);
    const ModelFacts facts = model_->facts();
    assumptions = facts.assumptions;
    assumptions.insert(assumptions.begin(), describe_step(facts));
  }

  void run(Profiler& profiler) override {
    for (std::int64_t done = 0; done < num_steps(); ++done) {
      bool in_backward = false;
      step_->run([&](Phase phase) {
        // Updates inside backward run on autograd's threads, and mark themselves.
        if (in_backward && phase != Phase::forward) return;
        in_backward = options_.step_in_backward && phase == Phase::backward;
        profiler.enter(phase);
      });
      profiler.step();
    }
  }

  void tear_down() override {
    step_.reset();
    model_.reset();
  }

 private:
  [[nodiscard]] std::string describe_step(const ModelFacts& facts) const {
    std::vector<std::string> parts;
    if (facts.batch) parts.push_back(fmt::format("batch {}", *facts.batch));
    if (facts.seq) parts.push_back(fmt::format("{} tokens", *facts.seq));
    if (!options_.precision.empty()) parts.push_back(options_.precision);
    parts.push_back(options_.inference ? "no backward" : "optimizer " + options_.optimizer);
    return fmt::format("Every step runs on the same inputs, with {}.", join(parts, ", "));
  }

  std::shared_ptr<const Workload> workload_;
  Options options_;
  c10::Device device_;
  c10::DeviceGuard on_device_{device_};
  std::unique_ptr<Model> model_;
  std::optional<TrainingStep> step_;
};

// Never destroyed: its entries may hold objects of an interpreter that has already gone.
auto& timeables() {
  static auto* const table = new std::map<std::string, TimeableFactory, std::less<>>();
  return *table;
}

Schedule overridden(const Schedule& own, const ProfileOptions& options) {
  const Schedule schedule{options.wait.value_or(own.wait), options.warmup.value_or(own.warmup),
                          options.active.value_or(own.active), options.repeat.value_or(own.repeat)};
  validate(schedule);
  return schedule;
}

Profile time_with(Timeable& timeable, const ProfileOptions& options) {
  if (auto* training = dynamic_cast<TrainingTimeable*>(&timeable)) {
    training->schedule = overridden(training->schedule, options);
  } else if (options.wait || options.warmup || options.active || options.repeat) {
    timeable.assumptions.emplace_back("This is no TrainingTimeable, so the schedule that was given does not apply.");
  }
  return timeable.time(options.log_dir, options.record_shapes, options.profile_memory, options.with_stack,
                       options.with_modules);
}

Profile time_made(std::string_view name, const TimeableFactory& factory, const ProfileOptions& options) {
  if (options.step != Options{} || options.device != ProfileOptions{}.device) {
    throw UsageError(
        fmt::format("{} is a timeable, which chooses its own model, batch and device. Drop those options; "
                    "--param-scale changes its sizes.",
                    printable(name)));
  }
  const std::shared_ptr<Timeable> timeable = factory(options.param_scale);
  if (!timeable) throw UsageError(fmt::format("The factory of {} made no timeable.", printable(name)));
  timeable->name = name;
  return time_with(*timeable, options);
}

}  // namespace

void register_timeable(const std::string& name, TimeableFactory factory) {
  if (name.empty() || name.find(':') != std::string::npos || name.starts_with('-')) {
    throw UsageError(fmt::format("'{}' cannot name a timeable. Use a word without a colon.", printable(name)));
  }
  const std::vector<std::string> models = workload_names();
  if (std::ranges::find(models, name) != models.end() || !timeables().emplace(name, std::move(factory)).second) {
    throw UsageError(
        fmt::format("A timeable or model named '{}' is already registered. Choose another name.", printable(name)));
  }
}

std::vector<std::string> list_timeables() {
  std::vector<std::string> names;
  for (const auto& [name, factory] : timeables()) names.push_back(name);
  return names;
}

Profile time_timeable(const std::shared_ptr<const Workload>& workload, const ProfileOptions& options) {
  const KeepRandomState keep(at::kCPU);
  ModelTimeable timeable(workload, options);
  return time_with(timeable, options);
}

Profile time_timeable(std::string_view name, const ProfileOptions& options) {
  overridden({}, options);  // Finding a model can take seconds of imports, so a bad schedule is reported first.
  if (const auto found = timeables().find(name); found != timeables().end()) {
    return time_made(name, found->second, options);
  }
  if (const std::size_t end = name.rfind(".py:"); end != std::string_view::npos && profile_frontend().load) {
    const auto [factory, workload] = profile_frontend().load(std::string(name));
    if (workload) return time_timeable(workload, options);
    return time_made(name, factory ? factory : timeables().at(std::string(name.substr(end + 4))), options);
  }
  if (const std::string hint = did_you_mean(name, list_timeables()); !hint.empty()) {
    const std::vector<std::string> models = workload_names();
    if (name.find(':') == std::string_view::npos && std::ranges::find(models, name) == models.end()) {
      throw UsageError(fmt::format("Unknown timeable '{}'. {}See --list.", printable(name), hint));
    }
  }
  return time_timeable(find_workload(name), options);
}

std::vector<TimedOutcome> time_all_timeables(const ProfileOptions& options) {
  overridden({}, options);
  std::vector<TimedOutcome> outcomes;
  for (const std::string& name : timeables().empty() ? workload_names() : list_timeables()) {
    TimedOutcome& outcome = outcomes.emplace_back(TimedOutcome{name});
    try {
      outcome.error = failure_of([&] { outcome.profile = time_timeable(name, options); }).value_or("");
    } catch (const UsageError& error) {
      outcome.error = first_line(error.what());
    }
  }
  return outcomes;
}

}  // namespace dryfit
