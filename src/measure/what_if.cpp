#include "measure/what_if.h"

#include <fmt/format.h>

#include <array>
#include <unordered_set>

#include "dryfit/separate.h"
#include "measure/real_machine.h"
#include "measure/results_folder.h"
#include "measure/timing.h"
#include "measure/validation.h"
#include "workload/random_state.h"
#include "workload/torch_errors.h"

namespace dryfit {
namespace {

bool is_in_question(ParameterClass kind, std::string_view weights) {
  return (kind == ParameterClass::conv_weights && weights != "linear") ||
         (kind == ParameterClass::linear_weights && weights != "conv");
}

/// The weights in question that a case classes otherwise, as it does an output head that is tied to the embedding.
std::vector<ClassedParameter> tied_weights(const Model& model, std::string_view weights) {
  const std::vector<ModelPart> parts = model.parts();
  std::unordered_set<const c10::TensorImpl*> others;
  for (const ClassedParameter& parameter : classify_parameters(parts)) {
    if (!is_in_question(parameter.kind, weights)) others.insert(parameter.tensor.unsafeGetTensorImpl());
  }
  std::vector<ClassedParameter> tied;
  for (const ModelPart& part : parts) {
    for (const ClassedParameter& own : classify_parameters({part})) {
      if (is_in_question(own.kind, weights) && others.erase(own.tensor.unsafeGetTensorImpl()) > 0) tied.push_back(own);
    }
  }
  return tied;
}

std::string choose_weights(const Model& model, const std::string& wanted) {
  const std::vector<ClassedParameter> parameters = classify_parameters(model.parts());
  const auto count = [&](std::string_view weights) {
    return std::ssize(tied_weights(model, weights)) + std::ranges::count_if(parameters, [&](const auto& parameter) {
             return is_in_question(parameter.kind, weights);
           });
  };
  const auto conv = count("conv");
  const auto linear = count("linear");
  if (conv + linear == 0) throw SkippedCase("The model has neither convolutions nor linear layers.");
  if ((wanted == "conv" && conv == 0) || (wanted == "linear" && linear == 0)) {
    throw SkippedCase(fmt::format("The model has no {} weights. Drop --weights.", wanted));
  }
  if (!wanted.empty()) return wanted;
  return conv >= linear ? "conv" : "linear";
}

WhatIf pose_what_if(const std::string& name, const Model& model, const MeasureOptions& how) {
  WhatIf what_if = {.model = name, .weights = choose_weights(model, how.weights)};
  for (const ClassedParameter& weight : tied_weights(model, what_if.weights)) what_if.tied.push_back(weight.name);
  return what_if;
}

/// A, B and C of r = (B - C) / A, by their index.
constexpr std::size_t kTermsOfShare = 3;

void select_term(CaseRunner& runner, std::size_t term, const std::string& weights, bool lean) {
  if (term < 2) return runner.select(term == 0 ? "all" : "all+input", lean);
  runner.select(fmt::format("all+input{}{}", weights == "linear" ? "" : "+no_grad_conv_weights",
                            weights == "conv" ? "" : "+no_grad_linear_weights"),
                lean);
  // B and C are fed embeddings, so all that a tied embedding's gradient costs there is the head's.
  for (const ClassedParameter& weight : tied_weights(runner.model(), weights)) weight.tensor.set_requires_grad(false);
}

void add_time_share(WhatIf& what_if, CaseRunner& runner, bool lean, const MeasureOptions& how) {
  for (std::size_t term = 0; term < kTermsOfShare; ++term) {
    select_term(runner, term, what_if.weights, lean);
    runner.warm_up(how.warmup);
  }
  std::array<Samples, kTermsOfShare> seconds;
  for (std::int64_t round = 0; round < how.repeats; ++round) {
    if (how.progress) how.progress(fmt::format("{}: what-if, round {} of {}", what_if.model, round + 1, how.repeats));
    for (const std::size_t term : turns_in_round(kTermsOfShare, round)) {
      select_term(runner, term, what_if.weights, lean);
      seconds[term].samples.push_back(runner.time_step(how.clock));
    }
  }
  what_if.rounds = how.repeats;
  what_if.time = time_share(seconds[0], seconds[1], seconds[2], how.factors);
}

void add_memory_shares(WhatIf& what_if, CaseRunner& runner, const MeasureOptions& how) {
  if (how.progress) how.progress(what_if.model + ": what-if, memory");
  const auto share = [&](bool lean) {
    std::vector<std::int64_t> peaks;
    for (std::size_t term = 0; term < kTermsOfShare; ++term) {
      select_term(runner, term, what_if.weights, lean);
      peaks.push_back(runner.forward_peak_bytes());
    }
    return memory_share(peaks[0], peaks[1], peaks[2], how.factors);
  };
  what_if.memory = share(true);
  what_if.stock_memory = share(false);
}

WhatIf answer_alone(const Workload& workload, const Options& options, MeasureOptions how, const char* file,
                    const char* quantity, const std::function<void(WhatIf&, CaseRunner&)>& add_shares) {
  how.what_if = true;
  validate_measurement(options, how);
  if (!how.cases.empty()) throw UsageError("A what-if has its own cases. To measure one more beside them, use case.");
  const KeepRandomState keep(at::kCPU);
  WhatIf what_if;
  with_plain_errors(workload.name(), [&] {
    CaseRunner runner(workload, options, find_real_device(how.device));
    what_if = pose_what_if(workload.name(), runner.model(), how);
    what_if.gradient_case = options.gradient_case;
    add_shares(what_if, runner);
  });
  if (how.results_dir.empty()) return what_if;
  append_csv(how.results_dir / file, to_csv(std::vector{what_if}));
  if (what_if.case_cost) {
    append_line(how.results_dir / "raw" / fmt::format("{}-{}.txt", quantity, what_if.weights),
                fmt::to_string(*what_if.case_cost));
  }
  return what_if;
}

}  // namespace

WhatIf measure_what_if(CaseRunner& runner, const std::string& model, bool lean, const MeasureOptions& how) {
  WhatIf what_if = pose_what_if(model, runner.model(), how);
  add_time_share(what_if, runner, lean, how);
  add_memory_shares(what_if, runner, how);
  return what_if;
}

WhatIf estimate_speedup(const Workload& workload, const Options& options, const MeasureOptions& how) {
  return answer_alone(workload, options, how, "speedup.csv", "time", [&](WhatIf& what_if, CaseRunner& runner) {
    if (!options.gradient_case.empty()) {
      runner.select(options.gradient_case, options.lean);
      runner.warm_up(how.warmup);
      what_if.case_cost = runner.time_steps(how).median();
    }
    add_time_share(what_if, runner, options.lean, how);
  });
}

WhatIf estimate_mem_savings(const Workload& workload, const Options& options, const MeasureOptions& how) {
  return answer_alone(workload, options, how, "memory_savings.csv", "memory", [&](WhatIf& what_if, CaseRunner& runner) {
    runner.select("all", options.lean);
    runner.warm_up(1);  // A library's workspace would otherwise be counted in the first case alone.
    if (!options.gradient_case.empty()) {
      runner.select(options.gradient_case, options.lean);
      what_if.case_cost = static_cast<double>(runner.forward_peak_bytes());
    }
    add_memory_shares(what_if, runner, how);
  });
}

}  // namespace dryfit
