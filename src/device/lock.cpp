#include "device/lock.h"

#include <pthread.h>

#include <mutex>

#include "device/session.h"

namespace dryfit::device {
namespace {

std::recursive_mutex& device_mutex() {
  static std::recursive_mutex* mutex = [] {
    // A forked child, such as a data loader's worker, must not inherit a lock that another thread holds.
    pthread_atfork(nullptr, nullptr, [] { mutex = new std::recursive_mutex(); });
    return new std::recursive_mutex();
  }();
  return *mutex;
}

}  // namespace

DeviceLock::DeviceLock() {
  if (device_mutex().try_lock()) return;
  const auto wait = [] { device_mutex().lock(); };
  frontend() != nullptr ? frontend()->while_blocked(wait) : wait();
}

DeviceLock::~DeviceLock() { device_mutex().unlock(); }

}  // namespace dryfit::device
