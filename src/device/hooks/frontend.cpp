#include "dryfit/frontend.h"

#include "device/session.h"
#include "device/values/values.h"
#include "dryfit/error.h"

namespace dryfit {
namespace {

using device::DeviceLock;
using device::Session;

std::shared_ptr<Frontend>& installed_frontend() {
  static auto* const frontend = new std::shared_ptr<Frontend>();  // Tensors are freed after statics are destroyed.
  return *frontend;
}

}  // namespace

Frontend* device::frontend() { return installed_frontend().get(); }

void device::note_made_up_value() {
  if (frontend() != nullptr) frontend()->value_made_up();
}

void set_frontend(std::shared_ptr<Frontend> frontend) {
  if (Session::current() != nullptr) throw Error("The frontend cannot change while a virtual GPU is open.");
  installed_frontend() = std::move(frontend);
}

Index declare_module(const Module& module) {
  const DeviceLock lock;
  return Session::current() == nullptr ? kNone : device::recorder().declare_module(module);
}

Index current_module() {
  const DeviceLock lock;
  return Session::current() == nullptr ? kNone : device::recorder().current_module();
}

void enter_module(Index module) {
  const DeviceLock lock;
  if (Session::current() == nullptr) return;
  device::session().interception().cover_new_operations();
  device::recorder().enter_module(module);
}

void leave_module(std::optional<std::int64_t> output_elements) {
  const DeviceLock lock;
  if (Session::current() == nullptr) return;
  if (output_elements && !device::Unrecorded::active() && !device::in_backward()) {
    device::recorder().add_module_output(*output_elements);
  }
  device::recorder().leave_module();
}

void fix_site(Index module, Index source, std::string_view operation, bool recomputes) {
  const DeviceLock lock;
  device::recorder().fix_site(
      {{{module, source}, operation.empty() ? kNone : device::recorder().intern_name(operation), recomputes}});
}

void free_site() {
  const DeviceLock lock;
  device::recorder().fix_site(std::nullopt);
}

Index declare_source(const SourceLine& line) {
  const DeviceLock lock;
  return device::recorder().intern_source(line);
}

std::optional<at::Tensor> known_values(const at::Tensor& tensor) {
  const DeviceLock lock;
  return device::computed_contents_of(tensor) <= device::Contents::typical ? std::optional(device::values_of(tensor))
                                                                           : std::nullopt;
}

void initialize_cuda() {
  const DeviceLock lock;
  for (device::Device& each : device::session().devices()) each.initialize();
}

std::optional<double> host_seconds() {
  const DeviceLock lock;
  return Session::current() == nullptr ? std::nullopt : device::streams().host_seconds();
}

void record_host_work(const std::string& name, double bytes) {
  const DeviceLock lock;
  if (Session::current() == nullptr || device::Unrecorded::active()) return;
  device::Recorder& recorder = device::recorder();
  recorder.assume_throughout("The optimizer's work on the CPU is bound by the host's memory, at an assumed rate.");
  const Work work{.kind = KernelKind::host, .bytes_moved = bytes, .launches = 0};
  device::streams().run(recorder.intern_signature({.name = name, .work = work}), device::Streams::current());
}

void run_own_kernels(std::string_view prefix) {
  const DeviceLock lock;
  device::session().interception().leave_alone(prefix);
}

std::int64_t write_count(const at::Tensor& tensor) {
  const DeviceLock lock;
  const device::VirtualStorage* storage = device::storage_of(tensor);
  return storage == nullptr ? 0 : storage->writes;
}

void forget_values(const at::Tensor& tensor) {
  const DeviceLock lock;
  device::forget_values(tensor, std::nullopt);
}

void resize_virtual_storage(const c10::Storage& storage, std::int64_t bytes) {
  TORCH_CHECK(bytes >= 0 && device::storage_of(storage.data_ptr()) != nullptr,
              "Expected a virtual storage and a size of 0 or more.");
  device::resize_storage(storage, bytes);
}

}  // namespace dryfit
