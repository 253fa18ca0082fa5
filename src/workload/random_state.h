#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

namespace dryfit {

/// Puts a device's default generator back as it was.
class KeepRandomState {
 public:
  explicit KeepRandomState(c10::Device device) : device_(device), state_(current(device)) {}
  KeepRandomState(const KeepRandomState&) = delete;
  KeepRandomState& operator=(const KeepRandomState&) = delete;
  ~KeepRandomState() { set(device_, state_); }

  static at::Tensor current(c10::Device device) { return at::globalContext().defaultGenerator(device).get_state(); }
  static void set(c10::Device device, const at::Tensor& state) {
    at::Generator(at::globalContext().defaultGenerator(device)).set_state(state);
  }

 private:
  c10::Device device_;
  at::Tensor state_;
};

}  // namespace dryfit
