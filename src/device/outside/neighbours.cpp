#include "device/outside/neighbours.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <utility>

#include "dryfit/error.h"

namespace dryfit::device {

struct Neighbours::Slot {
  std::atomic<pid_t> process;  ///< 0 if it is free.
  std::atomic<std::size_t> card;
  std::atomic<std::int64_t> bytes;
  std::atomic<std::int64_t> most_of_all;
};

Neighbours::Neighbours(const std::string& file, const std::string& card) : process_(::getpid()) {
  constexpr std::size_t kSlots = 128;
  constexpr std::size_t kBytes = kSlots * sizeof(Slot);
  const int opened = ::open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  const bool has_room = ::posix_fallocate(opened, 0, kBytes) == 0;
  void* const mapped = has_room ? ::mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, opened, 0) : MAP_FAILED;
  ::close(opened);
  if (mapped == MAP_FAILED) throw Error(fmt::format("Cannot write {}. Is its disk full?", file));
  slots_ = {static_cast<Slot*>(mapped), kSlots};
  forget_the_dead();
  for (Slot& slot : slots_) {
    if (pid_t nobody = 0; !slot.process.compare_exchange_strong(nobody, process_)) continue;
    slot.card = std::hash<std::string>()(card);
    slot.most_of_all = 0;
    own_ = &slot;
    return;
  }
  throw Error(fmt::format("More than {} processes use the GPU at once. Start fewer.", kSlots));
}

Neighbours::~Neighbours() {
  if (::getpid() == process_) {
    own_->bytes = 0;
    own_->process = 0;
  }
  ::munmap(slots_.data(), slots_.size_bytes());
}

void Neighbours::forget_the_dead() {
  next_look_ = std::chrono::steady_clock::now() + std::chrono::milliseconds(10);
  for (Slot& slot : slots_) {
    pid_t process = slot.process;
    std::error_code error;
    if (process == 0 || !std::filesystem::read_symlink(fmt::format("/proc/{}/exe", process), error).empty() ||
        error != std::errc::no_such_file_or_directory)
      continue;
    slot.bytes = 0;
    slot.process.compare_exchange_strong(process, 0);
  }
}

std::int64_t Neighbours::exchange(std::int64_t own_bytes) {
  const auto used =
      slots_.first(std::ranges::find_if(slots_, [](const Slot& slot) { return slot.card == 0; }) - slots_.begin());
  const auto others = [&] {
    std::int64_t bytes = 0;
    for (const Slot& slot : used) bytes += &slot != own_ && slot.card == own_->card ? slot.bytes.load() : 0;
    return bytes;
  };
  if (others() > 0 && std::chrono::steady_clock::now() > next_look_) forget_the_dead();
  const std::int64_t bytes = others();
  if (std::exchange(told_bytes_, own_bytes) == own_bytes || ::getpid() != process_) return bytes;
  own_->bytes = own_bytes;
  for (Slot& slot : used) {
    if (slot.card == own_->card) slot.most_of_all = std::max<std::int64_t>(slot.most_of_all, own_bytes + bytes);
  }
  return bytes;
}

std::int64_t Neighbours::most_bytes() const { return own_->most_of_all; }

}  // namespace dryfit::device
