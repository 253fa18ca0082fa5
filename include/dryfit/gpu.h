#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace dryfit {

inline constexpr std::string_view kDefaultGpu = "a100-80gb";

/// A card's data sheet. Memory needs the fields up to `context_bytes`; the rest serve the time model.
struct Gpu {
  std::string name;
  std::string product;  ///< What torch.cuda.get_device_name() answers.
  std::array<int, 2> compute_capability{};
  int multiprocessors = 0;
  int threads_per_multiprocessor = 2048;
  std::int64_t memory_bytes = 0;   ///< What CUDA can use, which is less than the size on the box.
  std::int64_t context_bytes = 0;  ///< The CUDA context and libraries, outside PyTorch's allocator.
  double memory_bandwidth_bytes_per_second = 0;
  std::int64_t l2_cache_bytes = 0;
  double base_clock_hz = 0;
  double boost_clock_hz = 0;
  double power_limit_watts = 0;
  std::map<std::string, double> flops_per_second;  ///< Dense peaks by "fp32", "tf32", "bf16", "fp8" and so on.
  double link_bytes_per_second = 0;                ///< To another GPU, one way.
  std::map<std::string, std::string> sources;      ///< By "memory", "context" and "specification".
  double host_link_bytes_per_second = 0;  ///< To the host, one way. 0 stands for the PCIe of the card's generation.
  std::map<std::string, double> time_parameters;  ///< In place of the time model's own, as `calibrate` measured them.

  /// The compute capability as one number: 86 for 8.6.
  [[nodiscard]] int architecture() const { return (10 * compute_capability[0]) + compute_capability[1]; }
  /// The shared memory of a multiprocessor, which follows from the architecture.
  [[nodiscard]] std::int64_t shared_memory_bytes() const;
};

/// The built-in table, then the user's own: the file that DRYFIT_GPUS names, and `register_gpu`.
std::vector<Gpu> gpus();

/// Finds a GPU by its name or product name, however it is spaced or cased, or reads one from a ".json" file.
Gpu find_gpu(std::string_view name);

/// The machine's own card, which `find_gpu` knows as "auto", with its calibration if it has one. This starts the CUDA
/// driver. Throws UsageError where there is no card.
Gpu machine_gpu();

/// Adds a GPU for this process, or replaces the one with its name.
void register_gpu(const Gpu& gpu);

/// Reads one GPU, or a list of them. An entry with "like": NAME starts from that GPU's figures.
std::vector<Gpu> load_gpus(const std::filesystem::path& path);

std::string to_text(const std::vector<Gpu>& table, bool with_sources);
std::string to_json(const std::vector<Gpu>& table);

}  // namespace dryfit
