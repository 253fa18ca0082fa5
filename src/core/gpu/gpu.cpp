#include "dryfit/gpu.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "base/json.h"
#include "base/text.h"
#include "core/gpu/gpu_json.h"
#include "core/timing/constants.h"
#include "dryfit/error.h"
#include "embedded/gpus_json.h"

namespace dryfit {
namespace {

// "NVIDIA GeForce RTX 4090" and "rtx-4090" both become "rtx4090".
std::string simplify(std::string_view name) {
  std::string simple = lower_case(name);
  std::erase_if(simple, [](char letter) { return letter == ' ' || letter == '-' || letter == '_'; });
  for (const std::string_view brand : {"nvidia", "geforce", "tesla"}) {
    if (simple.starts_with(brand)) simple.erase(0, brand.size());
  }
  return simple;
}

const std::vector<Gpu>& built_in_gpus() {
  static const std::vector<Gpu> table = [] {
    std::vector<Gpu> parsed;
    for (const Json& entry : Json::parse(embedded::gpus_json)) parsed.push_back(gpu_from_json(entry));
    return parsed;
  }();
  return table;
}

std::vector<Gpu>& registered_gpus() {
  static std::vector<Gpu> table;
  return table;
}

void add_or_replace(std::vector<Gpu>& table, const Gpu& gpu) {
  const auto same = std::ranges::find(table, simplify(gpu.name), [](const Gpu& other) { return simplify(other.name); });
  if (same == table.end()) {
    table.push_back(gpu);
  } else {
    *same = gpu;
  }
}

const Gpu& find_in(const std::vector<Gpu>& table, std::string_view name) {
  const std::string wanted = simplify(trim(name));
  for (const auto field : {&Gpu::name, &Gpu::product}) {
    const auto found = std::ranges::find(table, wanted, [&](const Gpu& gpu) { return simplify(gpu.*field); });
    if (found != table.end() && !wanted.empty()) return *found;
  }
  std::vector<std::string> names;
  names.reserve(table.size());
  for (const Gpu& gpu : table) names.push_back(gpu.name);
  throw UsageError(
      fmt::format("Unknown GPU '{}'. {}'dryfit gpus' lists them all.", printable(name), did_you_mean(wanted, names)));
}

Gpu checked(Gpu gpu) {
  const auto require = [&](bool holds, std::string_view need) {
    if (!holds) throw UsageError(fmt::format("GPU '{}' needs {}", printable(gpu.name), need));
  };
  const auto [major, minor] = gpu.compute_capability;
  require(!gpu.name.empty(), "a name");
  require(major >= 5 && major < 100 && minor >= 0 && minor < 10, "a compute_capability such as [8, 6]");
  require(gpu.multiprocessors > 0 && gpu.threads_per_multiprocessor >= 512, "its count of multiprocessors and threads");
  require(gpu.context_bytes > 0, "context_bytes, the memory that CUDA takes before any tensor");
  require(gpu.memory_bytes > gpu.context_bytes, "memory_bytes above its context_bytes");
  time_constants(gpu, gpu.time_parameters);  // It refuses wrong names and values.
  if (gpu.product.empty()) gpu.product = gpu.name;
  return gpu;
}

Gpu read_entry(const Json& entry, const std::filesystem::path& path) {
  Gpu base;
  std::string origin = path.filename().string();
  if (entry.contains("like")) {
    base = find_in(built_in_gpus(), entry["like"].get<std::string>());
    origin += ", else as " + base.name;
    base.name.clear();
    base.product.clear();
  }
  base.sources = {{"memory", origin}, {"context", origin}, {"specification", origin}};
  return checked(gpu_from_json(entry, base));
}

}  // namespace

std::vector<Gpu> load_gpus(const std::filesystem::path& path) {
  Json entries = read_json(path);
  if (entries.contains("gpus")) entries = Json(entries["gpus"]);
  if (!entries.is_array()) entries = Json::array({entries});
  const auto failure = [&](std::string_view cause) {
    return UsageError(fmt::format("In {}: {}{}", printable(path.string()), cause, cause.ends_with('.') ? "" : "."));
  };
  std::vector<Gpu> table;
  try {
    for (const Json& entry : entries) table.push_back(read_entry(entry, path));
  } catch (const Json::exception& error) {
    throw failure(describe(error));
  } catch (const Error& error) {
    throw failure(error.what());
  }
  return table;
}

std::vector<Gpu> gpus() {
  std::vector<Gpu> table = built_in_gpus();
  if (const char* path = std::getenv("DRYFIT_GPUS"); path != nullptr && *path != '\0') {
    for (const Gpu& gpu : load_gpus(path)) add_or_replace(table, gpu);
  }
  for (const Gpu& gpu : registered_gpus()) add_or_replace(table, gpu);
  return table;
}

Gpu find_gpu(std::string_view name) {
  if (lower_case(trim(name)) == "auto") return machine_gpu();
  if (!lower_case(name).ends_with(".json")) return find_in(gpus(), name);
  const std::vector<Gpu> table = load_gpus(name);
  if (table.size() != 1) {
    throw UsageError(fmt::format("{} holds {} GPUs, not one. Set DRYFIT_GPUS to this file and choose one by its name.",
                                 printable(name), table.size()));
  }
  return table.front();
}

void register_gpu(const Gpu& gpu) { add_or_replace(registered_gpus(), checked(gpu)); }

std::int64_t Gpu::shared_memory_bytes() const {
  const int major = compute_capability[0];
  if (major == 9 || major == 10) return 228 << 10;
  if (architecture() == 80) return 164 << 10;
  if (architecture() == 70) return 96 << 10;
  return major < 8 ? 64 << 10 : 100 << 10;
}

}  // namespace dryfit
