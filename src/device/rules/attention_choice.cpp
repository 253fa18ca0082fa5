// Which kernel scaled_dot_product_attention uses on a given GPU.

#include <ATen/native/transformers/attention.h>

#include "compat/behaviour.h"
#include "device/installation.h"
#include "device/rules/attention.h"
#include "device/session.h"

namespace dryfit::device {
namespace {

using at::SDPBackend;

struct Request {
  const at::Tensor& query;
  const at::Tensor& key;
  const at::Tensor& value;
  at::Tensor mask;
  double dropout;
  bool causal;
  bool grouped;
  int architecture;

  [[nodiscard]] std::int64_t width() const { return query.size(3); }
  [[nodiscard]] std::int64_t value_width() const { return value.size(3); }
  [[nodiscard]] bool same_heads() const { return query.size(1) == key.size(1) && query.size(1) == value.size(1); }
  [[nodiscard]] bool heads_divide() const {
    const bool has_one_key_head = compat::kAttentionSharesHeads && key.size(1) == 1 && value.size(1) == 1;
    return same_heads() || has_one_key_head ||
           (grouped && query.size(1) % key.size(1) == 0 && query.size(1) % value.size(1) == 0);
  }
  [[nodiscard]] bool half_on_ampere() const { return architecture >= 80 && is_half(query.scalar_type()); }
  [[nodiscard]] bool needs_gradient() const {
    return c10::GradMode::is_enabled() && (query.requires_grad() || key.requires_grad() || value.requires_grad());
  }
};

bool suits_any_fused_kernel(const Request& request) {
  const auto suits = [&](const at::Tensor& tensor) {
    return !tensor.is_nested() && tensor.dim() == 4 && tensor.numel() > 0 && tensor.size(0) == request.query.size(0) &&
           tensor.scalar_type() == request.query.scalar_type() && (tensor.stride(3) == 1 || tensor.size(3) == 1);
  };
  return suits(request.query) && suits(request.key) && suits(request.value) && request.key.size(3) == request.width() &&
         (!request.mask.defined() || request.mask.dim() == 0 || request.mask.stride(-1) == 1);
}

bool suits_flash(const Request& request) {
  const std::int64_t width = request.width();
  const bool small_shared_memory =
      request.architecture >= 86 && request.architecture / 10 != 9 && request.architecture / 10 != 10;
  const bool backward_fits = width <= 192 || (width > 224 && request.dropout == 0);
  return request.half_on_ampere() && !request.mask.defined() && width == request.value_width() && width <= 256 &&
         request.heads_divide() && request.key.size(1) == request.value.size(1) &&
         (!request.causal || request.query.size(2) == request.key.size(2)) &&
         (backward_fits || !small_shared_memory || !request.needs_gradient());
}

bool suits_efficient(const Request& request) {
  const c10::ScalarType dtype = request.query.scalar_type();
  if (dtype != at::kFloat && dtype != at::kHalf && !request.half_on_ampere()) return false;
  const bool uses_tensor_cores = request.architecture >= 80 || (request.architecture >= 70 && dtype == at::kHalf);
  const std::int64_t alignment = uses_tensor_cores ? 16 / request.query.element_size() : 1;
  const auto aligned = [&](const at::Tensor& tensor) {
    return tensor.size(3) % alignment == 0 && (!compat::kEfficientAttentionChecksOffsets || request.architecture < 80 ||
                                               tensor.storage_offset() % alignment == 0);
  };
  const bool heads_fit = compat::kAttentionSharesHeads
                             ? request.heads_divide() && request.key.size(1) == request.value.size(1)
                             : request.same_heads();
  return heads_fit && aligned(request.query) && aligned(request.key) && aligned(request.value);
}

bool cudnn_takes_widths(const Request& request) {
  const std::int64_t widest = std::max(request.width(), request.value_width());
  if (widest <= 128) return true;
  const bool is_hopper = request.architecture == 90;
  if (widest > 256 || (!is_hopper && request.architecture / 10 != 10)) return false;
  if (request.width() == 192 && request.value_width() == 128) return true;
  if (!compat::kCudnnWideHeads) return is_hopper;
  return !request.needs_gradient() || (request.width() == 256 && request.value_width() == 256);
}

bool suits_cudnn(const Request& request) {
  const at::Tensor& mask = request.mask;
  const bool mask_fits = !mask.defined() || ((mask.dim() == 2 || mask.dim() == 4) && !mask.requires_grad());
  const double sixteenths = request.dropout * 16;
  const bool decodes = request.dropout == 0 && !(compat::kNoCudnnDecodeOnBlackwell && request.architecture / 10 == 10);
  const at::Context& context = at::globalContext();
  return request.half_on_ampere() && cudnn_takes_widths(request) && request.width() % 8 == 0 &&
         request.value_width() % 8 == 0 && mask_fits && request.heads_divide() &&
         (!compat::kCudnnDropoutInSixteenths || sixteenths == std::floor(sixteenths)) && request.key.size(2) != 1 &&
         (decodes || request.query.size(2) != 1) && std::max(request.query.size(0), request.query.size(1)) <= 65535 &&
         (!context.deterministicAlgorithms() || context.deterministicAlgorithmsWarnOnly());
}

bool allows(SDPBackend backend, const Request& request) {
  const at::Context& context = at::globalContext();
  if (backend == SDPBackend::math) return context.userEnabledMathSDP();
  if (!suits_any_fused_kernel(request)) return false;
  return (backend == SDPBackend::flash_attention && context.userEnabledFlashSDP() && suits_flash(request)) ||
         (backend == SDPBackend::efficient_attention && context.userEnabledMemEfficientSDP() &&
          suits_efficient(request)) ||
         (backend == SDPBackend::cudnn_attention && context.userEnabledCuDNNSDP() && suits_cudnn(request));
}

using Order = std::array<SDPBackend, at::num_sdp_backends>;
constexpr Order kStockOrder = {SDPBackend::flash_attention, SDPBackend::efficient_attention, SDPBackend::math,
                               SDPBackend::cudnn_attention, SDPBackend::overrideable};
constexpr Order kCudnnFirst = {SDPBackend::cudnn_attention, SDPBackend::flash_attention,
                               SDPBackend::efficient_attention, SDPBackend::math, SDPBackend::overrideable};

void set_order(const Order& order) {
  std::vector<std::int64_t> numbers;
  for (const SDPBackend backend : order) numbers.push_back(static_cast<std::int64_t>(backend));
  at::globalContext().setSDPPriorityOrder(numbers);
}

std::int64_t choose(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                    const std::optional<at::Tensor>& mask, double dropout, bool causal, std::optional<double> /*scale*/,
                    bool grouped) {
  const int architecture = current_device().gpu().architecture();
  // At a process's first choice on these cards, torch replaces the order, even one that the user has set.
  if (!std::exchange(session().has_chosen_attention, true) && (architecture / 10 == 9 || architecture / 10 == 10) &&
      !c10::utils::check_env("TORCH_CUDNN_SDPA_DEPRIORITIZED").value_or(false)) {
    set_order(kCudnnFirst);
  }
  const Request request{query, key, value, mask.value_or(at::Tensor()), dropout, causal, grouped, architecture};
  for (const SDPBackend backend : at::globalContext().sDPPriorityOrder()) {
    if (allows(backend, request)) return static_cast<std::int64_t>(backend);
  }
  TORCH_CHECK(false, "No available kernel. Aborting execution.");
}

}  // namespace

void choose_attention_backend(Call& call) {
  call.result(choose(call.tensor("query"), call.tensor("key"), call.tensor("value"), call.tensor("attn_mask"),
                     call.argument("dropout_p").toDouble(), call.flag("is_causal"), std::nullopt,
                     call.flag("enable_gqa")));
  call.decomposed();
}

// The order of the back ends is one for the process, so the machine's own card may have changed it, and ours will.
void install_attention_choice(Installation& installation, bool real_gpu_has_started) {
  const Order order = at::globalContext().sDPPriorityOrder();
  installation.on_removal([order] { set_order(order); });
  if (real_gpu_has_started && order == kCudnnFirst) set_order(kStockOrder);
  installation.replace_stub(at::native::_fused_sdp_choice_stub, choose);
}

}  // namespace dryfit::device

bool dryfit::attention_allows(int backend, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                              const std::optional<at::Tensor>& mask, double dropout, bool causal, bool grouped) {
  return query.is_cuda() && device::allows(static_cast<at::SDPBackend>(backend),
                                           {query, key, value, mask.value_or(at::Tensor()), dropout, causal, grouped,
                                            device::current_device().gpu().architecture()});
}
