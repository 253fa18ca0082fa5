#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "dryfit/options.h"

namespace dryfit {

class Workload;

/// Repeated timings of one thing, in seconds. The statistics need at least one sample.
struct Samples {
  std::vector<double> samples;

  [[nodiscard]] double min() const;
  [[nodiscard]] double mean() const;
  [[nodiscard]] double median() const;
  [[nodiscard]] double deviation() const;  ///< The sample standard deviation; 0 for one sample.
  [[nodiscard]] std::int64_t outliers() const;
};

/// Allocator bytes, with the weights, buffers and inputs.
struct MeasuredMemory {
  std::int64_t forward_peak_bytes = 0;
  std::int64_t after_forward_bytes = 0;
  std::int64_t peak_bytes = 0;  ///< Of forward and backward.
  std::int64_t saved_for_backward_bytes = 0;
};

/// What a step would cost, relative to now, if its weight gradients cost `factor` times what they do.
struct Saving {
  double factor = 1;
  double cost = 1;
  double speedup = 1;  ///< 1 / cost.
};

/// The share r = (B - C) / A of a step's cost that is owed to weight gradients. Costs are seconds or bytes.
struct WeightShare {
  double all = 0;              ///< A: all parameters are differentiated.
  double with_input = 0;       ///< B: those and the input.
  double without_weights = 0;  ///< C: B without the weights in question.
  double share = 0;
  std::optional<double> uncertainty;  ///< Half of a 95% interval; none from a single round.
  std::vector<Saving> savings;        ///< Of `share` held between 0 and 1.
};

/// Each of the three has one sample per round, and the samples of a round were taken together.
WeightShare time_share(const Samples& all, const Samples& with_input, const Samples& without_weights,
                       const std::vector<double>& factors);
WeightShare memory_share(std::int64_t all, std::int64_t with_input, std::int64_t without_weights,
                         const std::vector<double>& factors);

struct WhatIf {
  std::string model;
  std::string weights;  ///< "conv", "linear" or "both".
  std::int64_t rounds = 0;
  std::optional<WeightShare> time;
  std::optional<WeightShare> memory;        ///< Of the forward peak, with lean backward.
  std::optional<WeightShare> stock_memory;  ///< The same without it.
  std::optional<std::string> skipped;
  std::vector<std::string> tied;    ///< The weights in question that were first registered by a layer of another kind.
  std::string gradient_case;        ///< The one in Options, if any, which is measured too.
  std::optional<double> case_cost;  ///< Its median seconds, or the bytes of its forward peak.
};

struct MeasuredCase {
  std::string model;
  std::string gradient_case;  ///< "own" for the model's own requires_grad.
  Samples seconds;
  std::optional<MeasuredMemory> memory;
  std::int64_t trainable_parameters = 0;
  std::vector<std::string> unused;     ///< Differentiated, but left without a gradient.
  std::optional<std::string> skipped;  ///< Why there are no figures.
  bool failed = false;                 ///< It was skipped for an error, and resuming tries it again.
  bool resumed = false;                ///< Some of it was measured by an earlier run.
};

struct MeasureOptions {
  std::vector<std::string> cases;  ///< By default, the one in Options.
  std::string device;              ///< "cpu", "cuda" or "cuda:N"; empty for a GPU if there is one.
  std::int64_t repeats = 5;
  std::int64_t warmup = 1;
  bool what_if = false;
  std::string weights;  ///< Whose gradients the what-if is about; empty for the kind with more layers.
  std::vector<double> factors = {0.9, 0.5, 0.1, 0.01};
  std::filesystem::path results_dir;
  bool restart = false;  ///< Replace the results in `results_dir`, instead of resuming from them.
  std::function<void(const std::string&)> progress;
  std::function<double()> clock;  ///< Seconds; by default the monotonic clock.
};

/// Real steps of some models, per gradient case.
struct Study {
  static constexpr int kFormatVersion = 1;
  using Facts = std::vector<std::pair<std::string, std::string>>;

  Facts machine;
  Facts settings;
  Facts models;  ///< By name, what tells a model and its inputs from others of that name.
  std::vector<MeasuredCase> rows;
  std::vector<WhatIf> what_if;
  std::vector<std::string> assumptions;

  /// Why some of the times are doubtful.
  [[nodiscard]] std::vector<std::string> warnings() const;
  /// A row's median time and forward peak over those of its model's case `all`, where both were measured.
  [[nodiscard]] std::optional<std::pair<double, double>> ratios_to_all(const MeasuredCase& row) const;

  void save(const std::filesystem::path& path, bool force = false) const;
  static Study load(const std::filesystem::path& path);
};

/// Measures forward, loss and backward; there is no optimizer. A case that fails is a row with its reason.
Study measure(const std::vector<std::shared_ptr<const Workload>>& workloads, const Options& options = {},
              const MeasureOptions& how = {});
Study measure(const std::vector<std::string>& models, const Options& options = {}, const MeasureOptions& how = {});

/// The weight gradients' share of a step's time. With a `results_dir`, it is also appended to speedup.csv there.
/// A case in `options` is timed too, and its seconds are appended to raw/time-WEIGHTS.txt, as memsave_torch does.
WhatIf estimate_speedup(const Workload& workload, const Options& options = {}, const MeasureOptions& how = {});
/// Their share of its memory, with and without lean backward. The files are memory_savings.csv and
/// raw/memory-WEIGHTS.txt.
WhatIf estimate_mem_savings(const Workload& workload, const Options& options = {}, const MeasureOptions& how = {});

/// For a host language that handles Ctrl-C itself. `check` runs between steps, and throws Interrupted.
void set_interrupt_check(void (*check)());

std::string to_text(const Study& study);
std::string to_json(const Study& study);
std::string to_csv(const Study& study);
std::string to_text(const WhatIf& what_if);
std::string to_json(const WhatIf& what_if);
std::string to_csv(const std::vector<WhatIf>& what_ifs);

}  // namespace dryfit
