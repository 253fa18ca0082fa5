// The workspaces that torch gives to cuBLAS and to cuBLASLt.

#include <cstdlib>

#include "compat/behaviour.h"
#include "device/rules/rules.h"
#include "device/session.h"

namespace dryfit {
namespace {

// CUBLAS_WORKSPACE_CONFIG is a list of ":KIBIBYTES:COUNT" pairs.
std::optional<std::int64_t> configured_workspace_bytes() {
  const char* config = std::getenv("CUBLAS_WORKSPACE_CONFIG");
  std::optional<std::int64_t> total;
  while (config != nullptr && *config == ':') {
    char* end = nullptr;
    const std::int64_t size = std::clamp<std::int64_t>(std::strtol(config + 1, &end, 10), 0, kGiB) * kKiB;
    if (*end != ':') break;
    total = total.value_or(0) + (size * std::clamp<std::int64_t>(std::strtol(end + 1, &end, 10), 0, kKiB));
    config = end;
  }
  return total;
}

}  // namespace

std::int64_t workspace_bytes(Blas library) {
  if (library == Blas::cublas_lt) {
    const char* kibibytes = std::getenv("CUBLASLT_WORKSPACE_SIZE");
    return kibibytes == nullptr ? kMiB : std::clamp<std::int64_t>(std::strtol(kibibytes, nullptr, 10), 0, kGiB) * kKiB;
  }
  const int major = device::current_device().gpu().compute_capability[0];
  const bool is_large = major == 9 || (major > 9 && compat::kLargeWorkspaceOnBlackwell);
  return configured_workspace_bytes().value_or(is_large ? 32 * kMiB : (2 * 4096 * kKiB) + (8 * 16 * kKiB));
}

// NOLINTNEXTLINE(*-to-static): rules reach the GPU through their Call.
void Call::use_cublas(Blas library) const { device::use_blas_workspace(library); }

void device::use_blas_workspace(Blas library) {
  const DeviceLock lock;
  device::Device& card = device::current_device();
  if (compat::kWorkspaceForEachProduct && !c10::utils::check_env("TORCH_CUBLAS_WORKSPACE_CACHE").value_or(false)) {
    card.label(*device::storage_of(device::temporary(workspace_bytes(library))), Category::workspace);
    return;
  }
  card.use_workspace("cuBLAS", workspace_bytes(Blas::cublas));
  if (library == Blas::cublas_lt &&
      !c10::utils::check_env("TORCH_CUBLASLT_UNIFIED_WORKSPACE").value_or(compat::kCublasLtSharesWorkspace)) {
    card.use_workspace("cuBLASLt", workspace_bytes(library));
  }
}

}  // namespace dryfit
