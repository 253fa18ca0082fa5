// nvidia-smi, as scripts use it: to count the cards and to ask for their figures. They are idle.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <map>

#include "driver/state.h"

namespace dryfit::driver {
namespace {

struct Field {
  std::string value;
  std::string unit;
};

std::map<std::string, Field> fields_of(int index) {
  const Card& own = card();
  const Field memory{std::to_string(own.memory_bytes >> 20), "MiB"};
  const Field clock{std::to_string(own.clock_khz / 1000), "MHz"};
  return {{"index", {std::to_string(index)}},
          {"count", {std::to_string(own.count)}},
          {"name", {static_cast<const char*>(own.name)}},
          {"uuid", {uuid_of(index)}},
          {"pci.bus_id", {bus_of(index)}},
          {"bus_id", {bus_of(index)}},
          {"serial", {"[N/A]"}},
          {"driver_version", {kDriverVersion}},
          {"compute_cap", {fmt::format("{}.{}", own.major, own.minor)}},
          {"compute_mode", {"Default"}},
          {"display_active", {"Disabled"}},
          {"display_mode", {"Disabled"}},
          {"fan.speed", {"[N/A]"}},
          {"mig.mode.current", {"[N/A]"}},
          {"memory.total", memory},
          {"memory.free", memory},
          {"memory.used", {"0", "MiB"}},
          {"memory.reserved", {"0", "MiB"}},
          {"utilization.gpu", {"0", "%"}},
          {"utilization.memory", {"0", "%"}},
          {"temperature.gpu", {"0"}},
          {"temperature.memory", {"0"}},
          {"power.draw", {"0.00", "W"}},
          {"power.limit", {fmt::format("{}.00", own.power_limit_watts), "W"}},
          {"clocks.sm", clock},
          {"clocks.max.sm", clock}};
}

int query(const std::vector<int>& cards, const std::vector<std::string>& names,
          const std::vector<std::string>& format) {
  const auto has = [&](const char* option) { return std::ranges::count(format, option) > 0; };
  std::vector<std::string> header;
  std::vector<std::vector<std::string>> rows(cards.size());
  for (const std::string& given : names) {
    const std::string name = given.starts_with("gpu_") ? given.substr(4) : given;
    if (!fields_of(0).contains(name)) throw CLI::ValidationError("the field " + given);
    const std::string unit = fields_of(0).at(name).unit;
    header.push_back(unit.empty() ? name : fmt::format("{} [{}]", name, unit));
    for (std::size_t row = 0; row < cards.size(); ++row)
      rows[row].push_back(fields_of(cards[row]).at(name).value + (unit.empty() || has("nounits") ? "" : " " + unit));
  }
  if (!has("noheader")) rows.insert(rows.begin(), header);
  for (const auto& row : rows) fmt::print("{}\n", fmt::join(row, ", "));
  return 0;
}

int print_links() {
  for (int column = 0; column < card().count; ++column) fmt::print("\tGPU{}", column);
  const std::string link = card().nvlinks > 0 ? fmt::format("NV{}", card().nvlinks) : "PHB";
  for (int row = 0; row < card().count; ++row) {
    fmt::print("\nGPU{}", row);
    for (int column = 0; column < card().count; ++column) fmt::print("\t{}", row == column ? " X " : link);
  }
  fmt::print("\n");
  return 0;
}

int run(int count, char** words) {
  CLI::App app("nvidia-smi, for dryfit's virtual GPUs");
  std::vector<int> cards;
  std::vector<std::string> names;
  std::vector<std::string> format;
  app.add_option("-i,--id", cards)->delimiter(',')->check(CLI::Range(0, card().count - 1));
  app.add_option("--query-gpu", names)->delimiter(',');
  app.add_option("--format", format)->delimiter(',');
  const CLI::Option* const lists = app.add_flag("-L,--list-gpus");
  const CLI::Option* const asks_for_processes = app.add_option("--query-compute-apps");
  app.add_subcommand("topo")->add_flag("-m,--matrix");
  app.parse(count, words);
  for (int index = 0, all = cards.empty() ? card().count : 0; index < all; ++index) cards.push_back(index);
  if (app.got_subcommand("topo")) return print_links();
  if (!names.empty()) return query(cards, names, format);
  if (*asks_for_processes) return 0;
  if (!*lists)
    fmt::print("| NVIDIA-SMI {0}    Driver Version: {0}    CUDA Version: {1}.{2} |\n", kDriverVersion,
               kCudaVersion / 1000, kCudaVersion % 1000 / 10);
  const char* const name = static_cast<const char*>(card().name);
  for (const int index : cards) {
    *lists ? fmt::print("GPU {}: {} (UUID: {})\n", index, name, uuid_of(index))
           : fmt::print("| {:>3}  {} | 0MiB / {}MiB | 0% |\n", index, name, card().memory_bytes >> 20);
  }
  return 0;
}

}  // namespace
}  // namespace dryfit::driver

int main(int count, char** words) {
  try {
    return dryfit::driver::run(count, words);
  } catch (const CLI::Error& error) {
    fmt::print(stderr, "dryfit's nvidia-smi cannot answer this ({}). It knows -L, -i, --query-gpu and topo -m.\n",
               error.what());
    return 2;
  }
}
