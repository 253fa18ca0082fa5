#pragma once

namespace dryfit::device {

/// Guards all of the virtual GPU's state. One thread may hold several.
class DeviceLock {
 public:
  DeviceLock();
  DeviceLock(const DeviceLock&) = delete;
  DeviceLock& operator=(const DeviceLock&) = delete;
  ~DeviceLock();
};

/// While one lives, this thread's tensors take none of the GPU's memory and its operations are not recorded.
class Unrecorded {
 public:
  Unrecorded() { ++depth_; }
  Unrecorded(const Unrecorded&) = delete;
  Unrecorded& operator=(const Unrecorded&) = delete;
  ~Unrecorded() { --depth_; }
  static bool active() { return depth_ > 0; }

 private:
  static inline thread_local int depth_ = 0;
};

}  // namespace dryfit::device
