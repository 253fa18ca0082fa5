#include "dryfit/study.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace dryfit {
namespace {

// Student's t for a two-sided 95% interval. Beyond the table, the first term of its expansion is within 1%.
double student_t95(std::size_t freedom) {
  constexpr std::array kTable = {12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179};
  constexpr double kNormal = 1.96;
  if (freedom <= kTable.size()) return kTable.at(freedom - 1);
  return kNormal + (std::pow(kNormal, 3) + kNormal) / (4 * static_cast<double>(freedom));
}

WeightShare weight_share(double all, double with_input, double without_weights, const std::vector<double>& factors) {
  WeightShare result = {all, with_input, without_weights, all > 0 ? (with_input - without_weights) / all : 0};
  for (const double factor : factors) {
    const double cost = 1 - (1 - factor) * std::clamp(result.share, 0.0, 1.0);
    result.savings.push_back({factor, cost, 1 / cost});
  }
  return result;
}

}  // namespace

double Samples::min() const {
  if (samples.empty()) throw Error("There are no samples, because the case was skipped.");
  return std::ranges::min(samples);
}

double Samples::mean() const {
  if (samples.size() < 2) return min();
  return std::reduce(samples.begin(), samples.end()) / static_cast<double>(samples.size());
}

double Samples::median() const {
  if (samples.size() < 2) return min();
  std::vector<double> sorted = samples;
  std::ranges::sort(sorted);
  return std::midpoint(sorted[(sorted.size() - 1) / 2], sorted[sorted.size() / 2]);
}

double Samples::deviation() const {
  if (samples.size() < 2) return 0;
  const double middle = mean();
  double squares = 0;
  for (const double sample : samples) squares += (sample - middle) * (sample - middle);
  return std::sqrt(squares / static_cast<double>(samples.size() - 1));
}

// Iglewicz and Hoaglin's modified z-score. A few samples can agree by chance, so small distances never count.
std::int64_t Samples::outliers() const {
  constexpr double kMostMedianDistances = 3.5 / 0.6745;
  constexpr double kHarmlessShare = 0.1;
  if (samples.size() < 3) return 0;
  const double middle = median();
  Samples distances;
  for (const double sample : samples) distances.samples.push_back(std::abs(sample - middle));
  const double limit = std::max(kMostMedianDistances * distances.median(), kHarmlessShare * middle);
  return std::ranges::count_if(distances.samples, [&](double distance) { return distance > limit; });
}

WeightShare time_share(const Samples& all, const Samples& with_input, const Samples& without_weights,
                       const std::vector<double>& factors) {
  constexpr double kErrorOfMedian = 1.2533;  // Over that of the mean: the root of pi / 2.
  WeightShare result = weight_share(all.median(), with_input.median(), without_weights.median(), factors);
  const std::size_t rounds = std::min({all.samples.size(), with_input.samples.size(), without_weights.samples.size()});
  if (rounds < 2 || result.all <= 0) return result;
  // What each round is off by, to first order. A drift of the machine's speed cancels within a round.
  Samples errors;
  for (std::size_t round = 0; round < rounds; ++round) {
    const double difference = with_input.samples[round] - without_weights.samples[round];
    errors.samples.push_back((difference - result.share * all.samples[round]) / result.all);
  }
  result.uncertainty = student_t95(rounds - 1) * kErrorOfMedian * errors.deviation() / std::sqrt(rounds);
  return result;
}

WeightShare memory_share(std::int64_t all, std::int64_t with_input, std::int64_t without_weights,
                         const std::vector<double>& factors) {
  WeightShare result = weight_share(static_cast<double>(all), static_cast<double>(with_input),
                                    static_cast<double>(without_weights), factors);
  result.uncertainty = 0;
  return result;
}

std::optional<std::pair<double, double>> Study::ratios_to_all(const MeasuredCase& row) const {
  const auto all = std::ranges::find_if(
      rows, [&](const MeasuredCase& other) { return other.model == row.model && other.gradient_case == "all"; });
  if (all == rows.end() || !all->memory || !row.memory) return std::nullopt;
  return std::pair(
      row.seconds.median() / all->seconds.median(),
      static_cast<double>(row.memory->forward_peak_bytes) / static_cast<double>(all->memory->forward_peak_bytes));
}

std::vector<std::string> Study::warnings() const {
  constexpr double kWideSpread = 0.1;
  std::vector<std::string> noisy;
  std::vector<std::string> warnings;
  for (const MeasuredCase& row : rows) {
    if (row.skipped) continue;
    const std::string name = fmt::format("{}, case {}", row.model, row.gradient_case);
    if (const std::int64_t outliers = row.seconds.outliers(); outliers > 0) {
      noisy.push_back(fmt::format("{} ({} outlier{})", name, outliers, outliers > 1 ? "s" : ""));
    } else if (const double spread = row.seconds.deviation() / row.seconds.median(); spread > kWideSpread) {
      noisy.push_back(fmt::format("{} (spread {:.0f}%)", name, 100 * spread));
    }
    if (!row.unused.empty()) {
      warnings.push_back(fmt::format("{}: the loss does not use {}{}, so backward has less to do.", name, row.unused[0],
                                     row.unused.size() > 1 ? fmt::format(" or {} more", row.unused.size() - 1) : ""));
    }
  }
  if (!noisy.empty()) {
    warnings.push_back(fmt::format("Some times are noisy: {}. Use a quiet machine, or raise --warmup and --repeats.",
                                   fmt::join(noisy, "; ")));
  }
  if (std::ranges::any_of(rows, [](const MeasuredCase& row) { return row.seconds.samples.size() == 1; })) {
    warnings.emplace_back("One sample says nothing about the spread. Raise --repeats.");
  }
  if (const auto resumed = std::ranges::count_if(rows, &MeasuredCase::resumed); resumed > 0) {
    warnings.push_back(
        fmt::format("{} of {} rows were resumed from an earlier run. If the model or the machine's load has changed, "
                    "use --restart.",
                    resumed, rows.size()));
  }
  return warnings;
}

}  // namespace dryfit
