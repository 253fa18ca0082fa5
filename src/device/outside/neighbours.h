#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <span>
#include <string>

namespace dryfit::device {

/// The processes of one command that use the same card. Each keeps its bytes in a file that they all map.
class Neighbours {
 public:
  /// Throws if too many processes use GPUs at once.
  Neighbours(const std::string& file, const std::string& card);
  Neighbours(const Neighbours&) = delete;
  Neighbours& operator=(const Neighbours&) = delete;
  ~Neighbours();

  /// Says what this process holds, and returns what the others do. A fork only listens.
  std::int64_t exchange(std::int64_t own_bytes);
  /// The most that they all have held together since this one came, even while it was idle.
  [[nodiscard]] std::int64_t most_bytes() const;

 private:
  struct Slot;

  void forget_the_dead();

  std::span<Slot> slots_;
  Slot* own_ = nullptr;
  pid_t process_;
  std::int64_t told_bytes_ = 0;
  std::chrono::steady_clock::time_point next_look_;
};

}  // namespace dryfit::device
