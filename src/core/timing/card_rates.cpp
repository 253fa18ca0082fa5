#include "core/timing/card_rates.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace dryfit {
namespace {

constexpr double kIssueSlotsPerCycle = 128;  // Four schedulers, a warp each.
constexpr double kVoltaTensorWidth = 1024;   // FLOPs per multiprocessor and cycle.

// The energy of an operation falls about in step with the process that a generation is made in.
double process_nanometers(int architecture) {
  if (architecture < 60) return 28;
  if (architecture < 70) return 16;
  if (architecture < 80) return 12;
  if (architecture == 80) return 7;
  return architecture < 89 ? 8 : 5;
}

}  // namespace

double soft_max(double first, double second) { return std::sqrt(std::hypot(first * first, second * second)); }

CardRates::CardRates(const Gpu& gpu, const TimeConstants& constants)
    : gpu_(gpu),
      constants_(constants),
      bytes_per_second_(constants.bandwidth_share *
                        required(gpu.memory_bandwidth_bytes_per_second, "memory_bandwidth_bytes_per_second")),
      cycles_per_second_(required(gpu.multiprocessors, "multiprocessors") *
                         required(gpu.boost_clock_hz, "boost_clock_hz")) {}

double CardRates::required(double figure, const std::string& key) const {
  if (std::isfinite(figure) && figure >= 1) return figure;
  throw Error(fmt::format("GPU '{}' has no {}, which the time model needs. Add it from the card's data sheet.",
                          printable(gpu_.name), key));
}

bool CardRates::on_tensor_cores(const std::string& arithmetic) const {
  return gpu_.architecture() >= 70 && arithmetic != "fp32" && arithmetic != "fp64";
}

double CardRates::peak_flops_per_second(const std::string& arithmetic) const {
  // Torch accumulates in fp32, so without tensor cores the faster 16-bit units go unused.
  const std::string key = on_tensor_cores(arithmetic) || arithmetic == "fp64" ? arithmetic : "fp32";
  const auto found = gpu_.flops_per_second.find(key);
  return required(found == gpu_.flops_per_second.end() ? 0 : found->second, "flops_per_second." + printable(key));
}

double CardRates::sustained_flops_per_second(const std::string& arithmetic, double widest) const {
  const double peak = peak_flops_per_second(arithmetic);
  double unthrottled = 0;
  double picojoules = process_nanometers(gpu_.architecture());
  if (on_tensor_cores(arithmetic)) {
    // A wider tensor core is harder to keep fed, but moves fewer operands for each FLOP.
    const double half_peak = arithmetic == "tf32" ? 2 * peak : peak;
    const double width = std::min(half_peak / cycles_per_second_, widest);
    const double relative_width = width / kVoltaTensorWidth;
    unthrottled =
        width * cycles_per_second_ * (peak / half_peak) / (1 + (constants_.tensor_stall_share * relative_width));
    picojoules *=
        constants_.tensor_picojoules_per_nanometer * (half_peak / peak) / std::sqrt(std::max(relative_width, 1.0));
  } else {
    // With as many fp32 lanes as issue slots, every load or address calculation displaces a multiply-add.
    const double issue_limit = 2 * kIssueSlotsPerCycle * cycles_per_second_ / constants_.fp32_instructions_per_fma;
    unthrottled = std::min(constants_.fp32_share * peak, issue_limit);
    picojoules *= constants_.fp32_picojoules_per_nanometer;
  }
  const double within_power = required(gpu_.power_limit_watts, "power_limit_watts") / (1e-12 * picojoules);
  return 1 / soft_max(1 / unthrottled, 1 / within_power);
}

}  // namespace dryfit
