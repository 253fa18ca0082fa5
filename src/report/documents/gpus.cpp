#include <fmt/format.h>

#include "core/gpu/gpu_json.h"
#include "dryfit/gpu.h"
#include "report/document.h"

namespace dryfit {
namespace {

std::string teraflops(const Gpu& gpu, const char* arithmetic) {
  const auto rate = gpu.flops_per_second.find(arithmetic);
  return rate == gpu.flops_per_second.end() || rate->second == 0 ? "-" : fmt::format("{:.1f}", rate->second / 1e12);
}

}  // namespace

std::string to_text(const std::vector<Gpu>& table, bool with_sources) {
  Section figures{
      .sheet = {{{"name", "name"},
                 {"product", "product"},
                 {"usable", "usable", Unit::bytes},
                 {"context", "context", Unit::bytes}}},
      .remarks = {"Rates are dense peaks in TFLOP/s. All figures are published ones; none was measured here."},
      .brief = {.titled = false}};
  for (const char* title : {"arch", "SMs", "GB/s", "fp32", "tf32", "fp16", "fp8", "watts"}) {
    figures.sheet.columns.push_back({title, title, Unit::count});
  }
  Document document;
  for (const Gpu& gpu : table) {
    figures.sheet.rows.push_back({gpu.name, gpu.product, gpu.memory_bytes, gpu.context_bytes,
                                  fmt::format("{}.{}", gpu.compute_capability[0], gpu.compute_capability[1]),
                                  gpu.multiprocessors,
                                  fmt::format("{:.0f}", gpu.memory_bandwidth_bytes_per_second / 1e9),
                                  teraflops(gpu, "fp32"), teraflops(gpu, "tf32"), teraflops(gpu, "fp16"),
                                  teraflops(gpu, "fp8"), fmt::format("{:.0f}", gpu.power_limit_watts)});
    if (!with_sources) continue;
    Section& sources = document.sections.emplace_back(Section{.title = "Sources for " + gpu.name});
    for (const auto& [figure, source] : gpu.sources) sources.items.push_back({fmt::format("{}: {}", figure, source)});
  }
  document.sections.insert(document.sections.begin(), figures);
  return to_text(document);
}

std::string to_json(const std::vector<Gpu>& table) {
  Json list = Json::array();
  for (const Gpu& gpu : table) list.push_back(gpu_to_json(gpu));
  return dump_json({{"schema", kJsonSchema}, {"gpus", list}});
}

}  // namespace dryfit
