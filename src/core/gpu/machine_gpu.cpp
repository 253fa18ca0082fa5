#include "core/gpu/machine_gpu.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>

#include "base/text.h"
#include "dryfit/error.h"

namespace dryfit {
namespace {

[[noreturn]] void fail_without_gpu(std::string_view cause) {
  throw UsageError(fmt::format(
      "This needs a real GPU, and {}. Without one, name a card from 'dryfit gpus' for estimate, run or fit.", cause));
}

/// The first device of the CUDA driver, which follows CUDA_VISIBLE_DEVICES as torch does.
class DriverDevice {
 public:
  // From cuda.h's CUdevice_attribute.
  enum class Attribute : std::uint8_t {
    clock_khz = 13,
    multiprocessors = 16,
    memory_clock_khz = 36,
    memory_bus_bits = 37,
    l2_cache_bytes = 38,
    threads_per_multiprocessor = 39,
    major = 75,
    minor = 76
  };

  DriverDevice() : library_(dlopen("libcuda.so.1", RTLD_NOW)) {
    if (library_ == nullptr) fail_without_gpu("this machine has no NVIDIA driver");
    call("cuInit", 0U);
    call("cuDeviceGet", &device_, 0);
  }

  [[nodiscard]] std::string name() const {
    std::array<char, 256> text{};
    call("cuDeviceGetName", text.data(), static_cast<int>(text.size() - 1), device_);
    return text.data();
  }

  [[nodiscard]] std::int64_t memory_bytes() const {
    std::size_t bytes = 0;
    call("cuDeviceTotalMem_v2", &bytes, device_);
    return static_cast<std::int64_t>(bytes);
  }

  [[nodiscard]] int get(Attribute attribute) const {
    int value = 0;
    call("cuDeviceGetAttribute", &value, static_cast<int>(attribute), device_);
    return value;
  }

 private:
  template <typename... Arguments>
  void call(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name));
    if (const int status = function == nullptr ? -1 : function(arguments...); status != 0) {
      fail_without_gpu(fmt::format("the driver offers none ({} gave {})", name, status));
    }
  }

  void* library_;
  int device_ = 0;
};

// Within an architecture a multiprocessor does the same work in a cycle, whatever the card.
Gpu scaled_from_its_kin(const DriverDevice& device) {
  using enum DriverDevice::Attribute;
  const int architecture = (10 * device.get(major)) + device.get(minor);
  const int count = device.get(multiprocessors);
  const bool is_geforce = device.name().find("GeForce") != std::string::npos;
  const Gpu kin = std::ranges::min(gpus(), {}, [&](const Gpu& other) {
    // A MIG slice has the name of its whole card, and then its own size.
    return std::tuple(std::abs(other.architecture() - architecture), !device.name().starts_with(other.product + " MIG"),
                      is_geforce != (other.product.find("GeForce") != std::string::npos),
                      std::abs(other.multiprocessors - count));
  });
  Gpu gpu = kin;
  gpu.product = device.name();
  gpu.name = lower_case(gpu.product);
  std::ranges::replace_if(gpu.name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '-');
  gpu.compute_capability = {device.get(major), device.get(minor)};
  gpu.multiprocessors = count;
  gpu.threads_per_multiprocessor = device.get(threads_per_multiprocessor);
  gpu.l2_cache_bytes = device.get(l2_cache_bytes);
  gpu.base_clock_hz = gpu.boost_clock_hz = 1e3 * device.get(clock_khz);
  // The memory moves a bit on both edges of its clock.
  gpu.memory_bandwidth_bytes_per_second = 2e3 * device.get(memory_clock_khz) * device.get(memory_bus_bits) / 8;
  const double size = static_cast<double>(count) / kin.multiprocessors;
  gpu.power_limit_watts *= size;
  for (auto& [arithmetic, rate] : gpu.flops_per_second) rate *= size * gpu.boost_clock_hz / kin.boost_clock_hz;
  gpu.sources = {
      {"specification", "the driver"},
      {"context", "as " + kin.name},
      {"assumed", fmt::format("The table lacks this card, so its context is that of {}, and its rates and its "
                              "power limit are scaled from there.",
                              kin.name)}};
  return gpu;
}

}  // namespace

Gpu installed_gpu() {
  const DriverDevice device;
  const std::vector<Gpu> table = gpus();
  const auto listed = std::ranges::find_if(table, [&](const Gpu& gpu) {
    return gpu.product == device.name() && gpu.multiprocessors == device.get(DriverDevice::Attribute::multiprocessors);
  });
  Gpu gpu = listed == table.end() ? scaled_from_its_kin(device) : *listed;
  gpu.memory_bytes = device.memory_bytes();
  gpu.sources["memory"] = "the driver";
  return gpu;
}

std::filesystem::path calibration_file(const Gpu& installed) {
  const char* const config = std::getenv("XDG_CONFIG_HOME");
  const char* const home = std::getenv("HOME");
  const std::filesystem::path folder = config != nullptr && config[0] == '/'
                                           ? std::filesystem::path(config)
                                           : std::filesystem::path(home == nullptr ? "/" : home) / ".config";
  return folder / "dryfit" / (installed.name + ".json");
}

Gpu machine_gpu() {
  const Gpu installed = installed_gpu();
  const std::filesystem::path file = calibration_file(installed);
  Gpu gpu = std::filesystem::exists(file) ? find_gpu(file.string()) : installed;
  gpu.memory_bytes = installed.memory_bytes;
  return gpu;
}

}  // namespace dryfit
