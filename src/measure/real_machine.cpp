#include "measure/real_machine.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>

#include <charconv>
#include <fstream>
#include <map>
#include <set>

#include "base/text.h"
#include "dryfit/measurement.h"
#include "dryfit/units.h"
#include "dryfit/version.h"
#include "dryfit/virtual_gpu.h"

namespace dryfit {
namespace {

/// The rest of the first line that starts with `key`; empty if there is none, or no such file.
std::string system_entry(const std::filesystem::path& file, std::string_view key = "") {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with(key)) return line.substr(std::min(line.find_first_not_of(" \t:", key.size()), line.size()));
  }
  return "";
}

std::optional<std::int64_t> system_number(const std::filesystem::path& file, std::string_view key = "") {
  const std::string text = system_entry(file, key);
  std::int64_t number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc{}) return std::nullopt;
  return number;
}

// Torch's device-neutral interfaces have no name for a card, but the driver lists them.
std::string installed_cards() {
  std::set<std::string> models;
  std::error_code absent;
  for (const auto& card : std::filesystem::directory_iterator("/proc/driver/nvidia/gpus", absent)) {
    models.insert(system_entry(card.path() / "information", "Model"));
  }
  return join({models.begin(), models.end()}, " or ");
}

c10::Device parse_real_device(const std::string& name) {
  try {
    if (const c10::Device device(lower_case(trim(name))); device.is_cpu() || device.is_cuda()) return device;
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): refused below.
  }
  throw UsageError(fmt::format("Unknown device '{}'. Choose cpu, cuda or cuda:N.", printable(name)));
}

}  // namespace

c10::Device find_real_device(const std::string& name) {
  if (VirtualGpu::current() != nullptr) {
    throw UsageError("A measurement needs a real device, but a virtual GPU is open. Close it first, or use estimate.");
  }
  const c10::Device wanted = name.empty() ? c10::Device(at::hasCUDA() ? at::kCUDA : at::kCPU) : parse_real_device(name);
  if (wanted.is_cpu()) return at::kCPU;
  const int count = at::hasCUDA() ? at::detail::getCUDAHooks().deviceCount() : 0;
  if (count == 0 || wanted.index() >= count) {
    throw UsageError(
        fmt::format("There is no device {}: torch sees {} CUDA devices. Use --device cpu, or dryfit estimate.",
                    wanted.str(), count));
  }
  at::globalContext().lazyInitDevice(wanted.type());
  return wanted.has_index() ? wanted : c10::impl::VirtualGuardImpl(wanted.type()).getDevice();
}

Study::Facts describe_real_machine(c10::Device device) {
  const std::string product = device.is_cpu() ? system_entry("/proc/cpuinfo", "model name") : installed_cards();
  return {{"device", device.str()},
          {"hardware", product.empty() ? "unknown" : product},
          {"threads", std::to_string(at::get_num_threads())},
          {"torch", std::string(kTorchVersion)},
          {"dryfit", std::string(kVersion)}};
}

std::string describe_device(c10::Device device) {
  const Study::Facts listed = describe_real_machine(device);
  const std::map<std::string, std::string> facts(listed.begin(), listed.end());
  return fmt::format("{} ({}, threads: {}, torch {})", facts.at("device"), facts.at("hardware"), facts.at("threads"),
                     facts.at("torch"));
}

std::vector<c10::Device> gpus_in_use() {
  std::vector<c10::Device> gpus;
  if (VirtualGpu::current() != nullptr || !at::hasCUDA()) return gpus;
  if (!c10::getDeviceAllocator(at::kCUDA)->initialized()) return gpus;
  const auto& hooks = at::detail::getCUDAHooks();
  for (c10::DeviceIndex index = 0; index < hooks.deviceCount(); ++index) {
    if (hooks.hasPrimaryContext(index)) gpus.emplace_back(at::kCUDA, index);
  }
  return gpus;
}

void synchronize_gpus() {
  for (const c10::Device gpu : gpus_in_use()) maybe_synchronize(gpu);
}

std::int64_t free_host_bytes() {
  const auto available_kib = system_number("/proc/meminfo", "MemAvailable");
  std::int64_t bytes = available_kib ? *available_kib * kKiB : std::numeric_limits<std::int64_t>::max();
  if (const auto limit = system_number("/sys/fs/cgroup/memory.max")) {
    bytes = std::min(bytes, *limit - system_number("/sys/fs/cgroup/memory.stat", "anon ").value_or(0));
  }
  if (const auto limit = system_number("/sys/fs/cgroup/memory/memory.limit_in_bytes")) {
    bytes = std::min(bytes, *limit - system_number("/sys/fs/cgroup/memory/memory.stat", "total_rss ").value_or(0));
  }
  return bytes;
}

}  // namespace dryfit
