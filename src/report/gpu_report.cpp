#include <fmt/format.h>

#include "base/json.h"
#include "base/text.h"
#include "dryfit/gpu.h"
#include "dryfit/units.h"
#include "report/table.h"

namespace dryfit {
namespace {

std::string teraflops(const Gpu& gpu, const char* arithmetic) {
  const auto rate = gpu.flops_per_second.find(arithmetic);
  return rate == gpu.flops_per_second.end() || rate->second == 0 ? "-" : fmt::format("{:.1f}", rate->second / 1e12);
}

}  // namespace

std::string to_text(const std::vector<Gpu>& table, bool with_sources) {
  Table figures("llrrrrrrrrr");
  figures.add({"name", "product", "usable", "context", "arch", "SMs", "GB/s", "fp32", "tf32", "fp16", "watts"});
  for (const Gpu& gpu : table) {
    figures.add({gpu.name, gpu.product, format_bytes(gpu.memory_bytes), format_bytes(gpu.context_bytes),
                 fmt::format("{}.{}", gpu.compute_capability[0], gpu.compute_capability[1]),
                 std::to_string(gpu.multiprocessors),
                 fmt::format("{:.0f}", gpu.memory_bandwidth_bytes_per_second / 1e9), teraflops(gpu, "fp32"),
                 teraflops(gpu, "tf32"), teraflops(gpu, "fp16"), fmt::format("{:.0f}", gpu.power_limit_watts)});
  }
  std::string text =
      figures.text() + "Rates are dense peaks in TFLOP/s. All figures are published ones; none was measured here.\n";
  if (!with_sources) return text;
  text += "\nSources\n";
  for (const Gpu& gpu : table) {
    text += printable(gpu.name) + "\n";
    for (const auto& [figure, source] : gpu.sources) text += wrap(fmt::format("  {:15}", printable(figure)), source);
  }
  return text;
}

std::string to_json(const std::vector<Gpu>& table) {
  Json list = Json::array();
  for (const Gpu& gpu : table) list.push_back(gpu_to_json(gpu));
  return dump_json({{"schema", kJsonSchema}, {"gpus", list}});
}

}  // namespace dryfit
