// ATen asks its CUDA hooks whether there is a GPU, whether it has cuDNN, and so on. Composite operations choose their
// kernels by the answers, and backward fails without them.
//
// There is no way to register other hooks: torch makes the one object when it loads and hands out references to it.
// That object has no data, only a pointer to its virtual functions. So this file swaps that pointer, and swaps it back.

#include <ATen/Context.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include <cstring>

#include "compat/libraries.h"
#include "compat/private_members.h"
#include "device/hooks/generator.h"
#include "device/hooks/installation.h"
#include "device/hooks/pinned_memory.h"
#include "device/session.h"

namespace dryfit::device {
namespace {

struct VirtualHooks final : at::CUDAHooksInterface {
  void init() const override {}
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasCUDA() const override { return true; }
  [[nodiscard]] bool hasCUDART() const override { return true; }
  [[nodiscard]] bool hasCuDNN() const override { return true; }
  [[nodiscard]] bool hasCuSOLVER() const override { return true; }
  [[nodiscard]] bool hasCuBLASLt() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex device) const override {
    return device >= 0 && device < cuda_device_count() && card_at(device) < session().job().devices;
  }

  [[nodiscard]] c10::DeviceIndex deviceCount() const override { return cuda_device_count(); }
  [[nodiscard]] int getNumGPUs() const override { return cuda_device_count(); }
  [[nodiscard]] c10::DeviceIndex current_device() const override { return cuda_device().index(); }
  [[nodiscard]] c10::DeviceIndex getCurrentDevice() const override { return cuda_device().index(); }
  void setCurrentDevice(c10::DeviceIndex device) const override { select_device(device); }
  [[nodiscard]] c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    const c10::DeviceIndex previous = cuda_device().index();
    select_device(device);
    return previous;
  }
  [[nodiscard]] c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }
  c10::Device getDeviceFromPtr(void* /*data*/) const override { return cuda_device(); }
  void deviceSynchronize(c10::DeviceIndex device) const override {
    const OnCard on_card(card_at(device));
    const DeviceLock lock;
    streams().synchronize(kNone);
  }

  [[nodiscard]] const at::Generator& getDefaultGenerator(c10::DeviceIndex /*device*/) const override {
    return default_virtual_generator();
  }
  [[nodiscard]] at::Generator getNewGenerator(c10::DeviceIndex /*device*/) const override {
    return make_virtual_generator();
  }

  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override {
    initialize_cuda();
    return &pinned_allocator();
  }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  [[nodiscard]] c10::Allocator* getCUDADeviceAllocator() const override { return &virtual_allocator(); }

  [[nodiscard]] bool compiledWithCuDNN() const override { return true; }
  [[nodiscard]] bool supportsDilatedConvolutionWithCuDNN() const override { return true; }
  [[nodiscard]] bool supportsDepthwiseConvolutionWithCuDNN() const override { return architecture() >= 70; }
  [[nodiscard]] bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return architecture() >= 80; }
  [[nodiscard]] bool supportsBFloat16RNNWithCuDNN() const override { return architecture() >= 80; }
  [[nodiscard]] long versionCuDNN() const override { return cudnn_version(); }
  [[nodiscard]] long versionRuntimeCuDNN() const override { return cudnn_version(); }
  [[nodiscard]] long versionCUDART() const override { return cuda_version(); }
  [[nodiscard]] double batchnormMinEpsilonCuDNN() const override { return 0; }
  [[nodiscard]] std::string showConfig() const override { return "  - dryfit's virtual GPU\n"; }

  static int architecture() { return session().device().gpu().architecture(); }
};

static_assert(sizeof(VirtualHooks) == sizeof(void*), "The hooks must hold nothing but their virtual table's pointer.");

}  // namespace

bool install_cuda_hooks(Installation& installation) {
  static const VirtualHooks ours;
  void* hooks = const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks());
  void* real_table = nullptr;
  std::memcpy(static_cast<void*>(&real_table), hooks, sizeof real_table);
  std::memcpy(hooks, static_cast<const void*>(&ours), sizeof real_table);
  at::Generator(default_virtual_generator()).set_current_seed(c10::default_rng_seed_val);
  // torch initializes CUDA only once. Its flag is set here and cleared on closing, so a real GPU can start later.
  c10::once_flag& started = compat::initialization_flags(at::globalContext())[static_cast<std::size_t>(c10::kCUDA)];
  bool had_started = true;
  c10::call_once(started, [&] { had_started = false; });
  installation.on_removal([hooks, real_table, had_started, &started] {
    std::memcpy(hooks, static_cast<const void*>(&real_table), sizeof real_table);
    if (!had_started) std::construct_at(&started);
  });
  return had_started;
}

}  // namespace dryfit::device

int dryfit::cuda_version() { return compat::kOurLibraries.cuda; }
int dryfit::cudnn_version() { return compat::kOurLibraries.cudnn; }
