#include <fmt/format.h>

#include "base/json.h"
#include "base/text.h"
#include "core/gpu/gpu_json.h"
#include "dryfit/error.h"
#include "dryfit/units.h"

namespace dryfit {
namespace {

template <typename GpuRef, typename Visit>
void visit_fields(GpuRef& gpu, const Visit& visit) {
  visit("name", gpu.name);
  visit("product", gpu.product);
  visit("compute_capability", gpu.compute_capability);
  visit("multiprocessors", gpu.multiprocessors);
  visit("threads_per_multiprocessor", gpu.threads_per_multiprocessor);
  visit("memory_bytes", gpu.memory_bytes);
  visit("context_bytes", gpu.context_bytes);
  visit("memory_bandwidth_bytes_per_second", gpu.memory_bandwidth_bytes_per_second);
  visit("l2_cache_bytes", gpu.l2_cache_bytes);
  visit("base_clock_hz", gpu.base_clock_hz);
  visit("boost_clock_hz", gpu.boost_clock_hz);
  visit("power_limit_watts", gpu.power_limit_watts);
  visit("flops_per_second", gpu.flops_per_second);
  visit("link_bytes_per_second", gpu.link_bytes_per_second);
  visit("host_link_bytes_per_second", gpu.host_link_bytes_per_second);
  visit("time_parameters", gpu.time_parameters);
  visit("sources", gpu.sources);
}

template <typename Field>
void read_field(const Json& value, Field& field) {
  if constexpr (std::is_same_v<Field, std::int64_t>) {
    if (value.is_string()) {
      field = parse_memory(value.get<std::string>()).value_or(0);
      return;
    }
  }
  if constexpr (std::is_integral_v<Field>) {
    if (std::abs(value.get<double>()) > static_cast<double>(std::numeric_limits<Field>::max()) / 2) {
      throw Error("the number is too large");
    }
  }
  if constexpr (std::is_same_v<Field, std::array<int, 2>>) {
    if (std::ranges::any_of(value, [](const Json& part) { return std::abs(part.get<double>()) > 1000; }))
      throw Error("the number is too large");
  }
  if constexpr (std::is_same_v<Field, std::map<std::string, double>>) {
    for (const auto& [key, figure] : value.get<Field>()) field[key] = figure;
  } else {
    value.get_to(field);
  }
}

void check_kinds_of_arithmetic(const Gpu& gpu) {
  const std::vector<std::string> units = {"fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8", "fp64_tensor"};
  for (const auto& [key, rate] : gpu.flops_per_second) {
    if (std::ranges::find(units, key) != units.end()) continue;
    throw Error(fmt::format(R"("flops_per_second": "{}" is not a kind of arithmetic. {}The kinds are {})",
                            printable(key), did_you_mean(key, units), join(units, ", ")));
  }
}

}  // namespace

Json gpu_to_json(const Gpu& gpu) {
  Json object;
  visit_fields(gpu, [&](const char* key, const auto& field) { object[key] = field; });
  return object;
}

Gpu gpu_from_json(const Json& object, Gpu gpu) {
  if (!object.is_object()) throw Error("a GPU must be an object with a name and figures");
  std::vector<std::string> keys = {"like"};
  visit_fields(gpu, [&](const char* key, auto& field) {
    keys.emplace_back(key);
    try {
      if (object.contains(key)) read_field(object[key], field);
    } catch (const Json::exception& error) {
      throw Error(fmt::format("\"{}\" has the wrong form: {}", key, describe(error)));
    } catch (const Error& error) {
      throw Error(fmt::format("\"{}\": {}", key, error.what()));
    }
  });
  for (const auto& [key, value] : object.items()) {
    if (std::ranges::find(keys, key) != keys.end()) continue;
    throw Error(fmt::format("\"{}\" is not a key of a GPU. {}See 'dryfit gpus --json' for the keys", printable(key),
                            did_you_mean(key, keys)));
  }
  check_kinds_of_arithmetic(gpu);
  return gpu;
}

}  // namespace dryfit
