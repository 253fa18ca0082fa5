#include <fmt/format.h>

#include "base/text.h"
#include "core/options/option_table.h"
#include "dryfit/registry.h"
#include "dryfit/study.h"
#include "dryfit/units.h"
#include "measure/case_runner.h"
#include "measure/failure.h"
#include "measure/fingerprint.h"
#include "measure/real_machine.h"
#include "measure/results_folder.h"
#include "measure/timing.h"
#include "measure/validation.h"
#include "measure/what_if.h"
#include "workload/apply_case.h"
#include "workload/random_state.h"

namespace dryfit {
namespace {

// A batch of 1 is also what a model with fixed inputs gets, so it is listed only once a model has used it.
Study::Facts measured_settings(Options options, bool uses_batch = false) {
  options.precision = lower_case(options.precision);
  options.optimizer = Options{}.optimizer;  // A measurement has none.
  options.gradient_case.clear();            // Each row names its own.
  return uses_batch ? settings_of(options, {"batch"}) : settings_of(options);
}

std::vector<std::string> cases_to_measure(const Options& options, const MeasureOptions& how) {
  if (!how.cases.empty()) return how.cases;
  return {options.gradient_case.empty() ? std::string(kOwnCase) : options.gradient_case};
}

bool has_factors(const WeightShare& share, const std::vector<double>& factors) {
  return std::ranges::equal(share.savings, factors, {}, &Saving::factor);
}

/// Measures one model after another into a Study, and stores it as it grows.
class StudyRun {
 public:
  StudyRun(const Options& options, const MeasureOptions& how, bool has_several_models)
      : options_(options),
        how_(how),
        has_several_models_(has_several_models),
        device_(find_real_device(how.device)),
        study_{.machine = describe_real_machine(device_), .settings = measured_settings(options)},
        folder_(how.results_dir, study_, how.restart) {
    assume("A step is forward, loss and backward, with no optimizer. Times are medians, ± one standard deviation.");
    assume(fmt::format("Bytes are those of torch's allocator, with the weights and inputs, but without {}.",
                       device_.is_cpu() ? "what libraries allocate themselves" : "the context and cuBLAS's workspace"));
  }

  // Every case gets one sample before any gets its second.
  void add(const Workload& workload) {
    workload_ = &workload;
    build();
    const std::size_t first = study_.rows.size();
    for (const std::string& name : cases_to_measure(options_, how_)) start_row(name);
    const std::size_t count = study_.rows.size() - first;
    for (std::int64_t round = 1; round < how_.repeats; ++round) {
      bool sampled = false;
      for (const std::size_t turn : turns_in_round(count, round)) {
        MeasuredCase& row = study_.rows[first + turn];
        if (row.skipped || std::ssize(row.seconds.samples) > round) continue;
        if (!std::exchange(sampled, true)) report(fmt::format("round {} of {}", round + 1, how_.repeats));
        attempt_row(row, [&] { row.seconds.samples.push_back(selected(row).time_step(how_.clock)); });
      }
      if (sampled) folder_.store(study_);
    }
    if (how_.what_if) add_what_if();
    runner_.reset();
    for (const std::string& text : folder_.stored().assumptions) {
      if (text.starts_with(workload.name() + ": ")) assume(text);
    }
  }

  Study finish() { return std::move(study_); }

 private:
  struct Outcome {
    std::optional<std::string> reason;
    bool failed = true;
  };

  // This runs even if no step is left to measure, because only the built model shows whether the stored rows are its.
  void build() {
    report("building");
    built_ = attempt([&] { runner_ = std::make_unique<CaseRunner>(*workload_, options_, device_); });
    if (!runner_) return;
    const auto& [name, print] = study_.models.emplace_back(workload_->name(), fingerprint(runner_->model()));
    folder_.check_same_model(name, print);
    if (runner_->model().facts().batch) study_.settings = measured_settings(options_, /*uses_batch=*/true);
  }

  void start_row(const std::string& name) {
    const std::vector<MeasuredCase>& stored = folder_.stored().rows;
    const auto earlier = std::ranges::find_if(stored, [&](const MeasuredCase& row) {
      return row.model == workload_->name() && row.gradient_case == name && !row.skipped;
    });
    if (runner_ && earlier != stored.end()) {
      report(fmt::format("case {} is resumed", name));
      MeasuredCase& row = study_.rows.emplace_back(*earlier);
      row.resumed = true;
      if (std::ssize(row.seconds.samples) < how_.repeats) {
        attempt_row(row, [&] { selected(row).warm_up(how_.warmup); });
      }
      return;
    }
    report("case " + name);
    MeasuredCase& row = study_.rows.emplace_back(MeasuredCase{.model = workload_->name(), .gradient_case = name});
    attempt_row(row, [&] {
      CaseRunner& runner = selected(row);
      row.trainable_parameters = runner.trainable_parameters();
      row.unused = runner.warm_up(how_.warmup);
      row.seconds.samples.push_back(runner.time_step(how_.clock));
      row.memory = runner.measure_memory();
      describe_model(runner);
    });
    folder_.store(study_);
  }

  void add_what_if() {
    const std::string model = workload_->name();
    for (const WhatIf& earlier : folder_.stored().what_if) {
      if (runner_ && earlier.model == model && earlier.time && earlier.rounds >= how_.repeats &&
          has_factors(*earlier.time, how_.factors) && (how_.weights.empty() || how_.weights == earlier.weights)) {
        study_.what_if.push_back(earlier);
        return;
      }
    }
    WhatIf what_if = {.model = model};
    what_if.skipped = attempt_on_model([&] { what_if = measure_what_if(*runner_, model, options_.lean, how_); }).reason;
    study_.what_if.push_back(std::move(what_if));
    folder_.store(study_);
  }

  Outcome attempt(const std::function<void()>& work) const {
    try {
      return {failure_of(work)};
    } catch (const SkippedCase& skipped) {
      return {skipped.what(), false};
    } catch (const UsageError& error) {
      if (!has_several_models_) throw;
      return {error.what()};  // An option that does not suit this model may suit the others.
    }
  }

  Outcome attempt_on_model(const std::function<void()>& work) const { return runner_ ? attempt(work) : built_; }

  void attempt_row(MeasuredCase& row, const std::function<void()>& work) const {
    if (const auto [reason, failed] = attempt_on_model(work); reason) {
      row = {.model = row.model, .gradient_case = row.gradient_case, .skipped = reason, .failed = failed};
    }
  }

  CaseRunner& selected(const MeasuredCase& row) {
    runner_->select(row.gradient_case, options_.lean);
    return *runner_;
  }

  void describe_model(const CaseRunner& runner) {
    const ModelFacts facts = runner.model().facts();
    const std::string lead = workload_->name() + ": ";
    if (!facts.batch) assume(lead + "Its inputs are fixed, so no batch size applies to it.");
    if (options_.input.empty() && !facts.input.empty()) assume(lead + "A sample is " + format_shape(facts.input) + ".");
    if (!options_.seq && facts.seq) assume(fmt::format("{}A sample has {} tokens.", lead, *facts.seq));
    for (const std::string& text : assumptions_of(runner.model(), runner.options())) assume(lead + text);
  }

  void assume(const std::string& text) {
    if (std::ranges::find(study_.assumptions, text) == study_.assumptions.end()) study_.assumptions.push_back(text);
  }

  void report(const std::string& activity) const {
    if (how_.progress) how_.progress(workload_->name() + ": " + activity);
  }

  const Options& options_;
  const MeasureOptions& how_;
  bool has_several_models_;
  c10::Device device_;
  Study study_;
  ResultsFolder folder_;
  const Workload* workload_ = nullptr;
  std::unique_ptr<CaseRunner> runner_;
  Outcome built_;
};

void check_names_differ(std::vector<std::string> names, std::string_view what) {
  std::ranges::sort(names);
  if (const auto twice = std::ranges::adjacent_find(names); twice != names.end()) {
    throw UsageError(fmt::format("Two {} are named {}, so their rows could not be told apart. Drop or rename one.",
                                 what, printable(*twice)));
  }
}

}  // namespace

Study measure(const std::vector<std::shared_ptr<const Workload>>& workloads, const Options& options,
              const MeasureOptions& how) {
  validate_measurement(options, how);
  if (workloads.empty()) throw UsageError("There is no model to measure. Name at least one.");
  std::vector<std::string> names;
  names.reserve(workloads.size());
  for (const auto& workload : workloads) names.push_back(workload->name());
  check_names_differ(names, "models");
  check_names_differ(how.cases, "cases");
  const KeepRandomState keep(at::kCPU);
  StudyRun run(options, how, workloads.size() > 1);
  for (const auto& workload : workloads) run.add(*workload);
  return run.finish();
}

Study measure(const std::vector<std::string>& models, const Options& options, const MeasureOptions& how) {
  validate_measurement(options, how);
  find_real_device(how.device);  // Finding a model can take seconds of imports, so a wrong name is reported first.
  std::vector<std::shared_ptr<const Workload>> workloads;
  workloads.reserve(models.size());
  for (const std::string& model : models) workloads.push_back(find_workload(model));
  return measure(workloads, options, how);
}

}  // namespace dryfit
