#pragma once

#include <cstdint>

// The virtual driver is loaded into programs that know nothing of dryfit, so only plain data crosses to it.
namespace dryfit::driver {

/// In a command's folder. Its first line is the card's name, and its second the numbers of Card in their order.
inline constexpr const char* kCardFile = "card.txt";

struct Card {
  int count = 0;  ///< On this node.
  int major = 0;
  int minor = 0;
  int multiprocessors = 0;
  int threads_per_multiprocessor = 0;
  std::int64_t shared_bytes = 0;  ///< Of a multiprocessor.
  std::int64_t memory_bytes = 0;
  std::int64_t l2_cache_bytes = 0;
  int clock_khz = 0;
  int memory_clock_khz = 0;  ///< Of a bus of kBusBits.
  int power_limit_watts = 0;
  int nvlinks = 0;
  char name[96] = {};
};

/// The table has only a card's bandwidth, which code derives from the bus and its clock.
inline constexpr int kBusBits = 1024;

/// All 0 for any other kernel.
struct Product {
  std::int64_t batch = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t depth = 0;
  int type = -1;  ///< The operands' cudaDataType, where the call gives it.
};

/// What an open virtual GPU does for the driver. None of these may throw.
struct Host {
  int (*current_device)();
  void (*select_device)(int index);
  /// Null if the card has no room. Without `charges` it only takes addresses.
  void* (*allocate)(std::int64_t bytes, bool charges);
  void (*release)(void* pointer);
  std::int64_t (*free_bytes)(int index);
  void (*launch)(const Product& product);
  void (*read_back)();
  void (*use_blas)();
  void (*synchronize)();
  void (*refuse)(const char* call, const char* library);
};

/// The driver exports a function of this name. Null takes the Host away.
inline constexpr const char* kAttach = "dryfit_driver_attach";
using Attach = void (*)(const Host*);

/// Where the virtual GPU's pointers lie.
inline constexpr std::uint64_t kFirstPointer = std::uint64_t{1} << 61;
inline constexpr std::uint64_t kPointerSpan = std::uint64_t{1} << 52;

}  // namespace dryfit::driver
