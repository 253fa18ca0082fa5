// Which kernel scaled_dot_product_attention uses on a given GPU.

#include <ATen/native/transformers/attention.h>
#include <fmt/format.h>

#include "compat/behaviour.h"
#include "device/hooks/installation.h"
#include "device/rules/attention.h"
#include "device/session.h"
#include "device/trace/questions.h"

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

/// Why a kernel does not take a request; empty if it does.
using Refusal = std::string_view;

Refusal first_unmet(std::initializer_list<std::pair<bool, Refusal>> conditions) {
  const auto* unmet = std::ranges::find(conditions, false, &std::pair<bool, Refusal>::first);
  return unmet == conditions.end() ? Refusal() : unmet->second;
}

constexpr Refusal kNeedsAmpere = "needs an Ampere card or later";
constexpr Refusal kNeedsHalf = "needs fp16 or bf16, as under autocast";
constexpr Refusal kNeedsEqualHeads = "needs as many key and value heads as query heads, so repeat_interleave them";

Refusal refusal_of_all(const Request& request) {
  const auto all = [&](const auto& holds) {
    return holds(request.query) && holds(request.key) && holds(request.value);
  };
  if (!all([](const at::Tensor& each) { return !each.is_nested() && each.dim() == 4 && each.numel() > 0; }))
    return "needs 4 dimensions (batch, heads, tokens, width), so unsqueeze or reshape the tensors";
  return first_unmet({{all([&](const at::Tensor& each) { return each.size(0) == request.query.size(0); }),
                       "needs one batch size, so expand the keys and values"},
                      {all([&](const at::Tensor& each) { return each.scalar_type() == request.query.scalar_type(); }),
                       "needs one dtype"},
                      {all([](const at::Tensor& each) { return each.stride(3) == 1 || each.size(3) == 1; }),
                       "needs a last stride of 1, so call contiguous()"},
                      {request.key.size(3) == request.width(), "needs keys as wide as the queries"},
                      {!request.mask.defined() || request.mask.dim() == 0 || request.mask.stride(-1) == 1,
                       "needs a mask with a last stride of 1, so call contiguous() on it"}});
}

Refusal refusal_of_flash(const Request& request) {
  const std::int64_t width = request.width();
  const bool small_shared_memory =
      request.architecture >= 86 && request.architecture / 10 != 9 && request.architecture / 10 != 10;
  const bool backward_fits = width <= 192 || (width > 224 && request.dropout == 0);
  return first_unmet({{request.architecture >= 80, kNeedsAmpere},
                      {request.half_on_ampere(), kNeedsHalf},
                      {!request.mask.defined(), "takes no attn_mask, only is_causal"},
                      {width == request.value_width() && width <= 256, "needs one head width, of 256 at most"},
                      {request.heads_divide() && request.key.size(1) == request.value.size(1), kNeedsEqualHeads},
                      {!request.causal || request.query.size(2) == request.key.size(2),
                       "takes is_causal only with as many keys as queries"},
                      {backward_fits || !small_shared_memory || !request.needs_gradient(),
                       "cannot train heads this wide on this card"}});
}

Refusal refusal_of_efficient(const Request& request) {
  const c10::ScalarType dtype = request.query.scalar_type();
  const bool uses_tensor_cores = request.architecture >= 80 || (request.architecture >= 70 && dtype == at::kHalf);
  const std::int64_t alignment = uses_tensor_cores ? std::max<std::int64_t>(16 / request.query.element_size(), 1) : 1;
  const auto aligned = [&](const at::Tensor& tensor) {
    return tensor.size(3) % alignment == 0 && (!compat::kEfficientAttentionChecksOffsets || request.architecture < 80 ||
                                               tensor.storage_offset() % alignment == 0);
  };
  const bool heads_fit = compat::kAttentionSharesHeads
                             ? request.heads_divide() && request.key.size(1) == request.value.size(1)
                             : request.same_heads();
  return first_unmet({{dtype == at::kFloat || dtype == at::kHalf || request.half_on_ampere(),
                       "needs fp32 or fp16, or bf16 from Ampere on"},
                      {heads_fit, kNeedsEqualHeads},
                      {aligned(request.query) && aligned(request.key) && aligned(request.value),
                       "needs heads aligned to 16 bytes, so pad their width to a multiple of 8"}});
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

Refusal refusal_of_cudnn(const Request& request) {
  const at::Tensor& mask = request.mask;
  const bool mask_fits = !mask.defined() || ((mask.dim() == 2 || mask.dim() == 4) && !mask.requires_grad());
  const double sixteenths = request.dropout * 16;
  const bool decodes = request.dropout == 0 && !(compat::kNoCudnnDecodeOnBlackwell && request.architecture / 10 == 10);
  const at::Context& context = at::globalContext();
  return first_unmet(
      {{request.architecture >= 80, kNeedsAmpere},
       {request.half_on_ampere(), kNeedsHalf},
       {cudnn_takes_widths(request) && request.width() % 8 == 0 && request.value_width() % 8 == 0,
        "does not take this head width"},
       {mask_fits, "needs a mask of 2 or 4 dimensions, without a gradient"},
       {request.heads_divide(), kNeedsEqualHeads},
       {!compat::kCudnnDropoutInSixteenths || sixteenths == std::floor(sixteenths), "needs dropout in sixteenths"},
       {request.key.size(2) != 1 && (decodes || request.query.size(2) != 1), "needs more than one token"},
       {std::max(request.query.size(0), request.query.size(1)) <= 65535, "takes 65,535 samples or heads at most"},
       {!context.deterministicAlgorithms() || context.deterministicAlgorithmsWarnOnly(), "is not deterministic"}});
}

Refusal refusal_of(SDPBackend backend, const Request& request) {
  constexpr Refusal kOff = "is switched off, as by sdpa_kernel";
  const at::Context& context = at::globalContext();
  if (backend == SDPBackend::math) return context.userEnabledMathSDP() ? Refusal() : kOff;
  if (const Refusal shared = refusal_of_all(request); !shared.empty()) return shared;
  if (backend == SDPBackend::flash_attention) return context.userEnabledFlashSDP() ? refusal_of_flash(request) : kOff;
  if (backend == SDPBackend::efficient_attention)
    return context.userEnabledMemEfficientSDP() ? refusal_of_efficient(request) : kOff;
  return backend == SDPBackend::cudnn_attention && context.userEnabledCuDNNSDP() ? refusal_of_cudnn(request) : kOff;
}

bool allows(SDPBackend backend, const Request& request) { return refusal_of(backend, request).empty(); }

void observe_fallback(const Request& request) {
  if (request.query.is_nested() || request.key.is_nested() || request.query.dim() < 2 || request.key.dim() < 2) return;
  const auto reason = [&](SDPBackend backend) {
    const Refusal refusal = refusal_of(backend, request);
    return refusal.empty() ? "would take it, but comes after the math kernel unless sdpa_kernel selects it" : refusal;
  };
  const Refusal shared = refusal_of_all(request);
  const std::string text =
      shared.empty() ? fmt::format("Flash attention {}. The memory-efficient kernel {}. cuDNN's {}.",
                                   reason(SDPBackend::flash_attention), reason(SDPBackend::efficient_attention),
                                   reason(SDPBackend::cudnn_attention))
                     : fmt::format("Each {}.", shared);
  const DeviceLock lock;
  watch::observe("attention-fallback", text, kNone,
                 recorder().intern_tensor(at::kFloat, {request.query.size(-2), request.key.size(-2)}));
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
    if (!allows(backend, request)) continue;
    if (backend == SDPBackend::math) observe_fallback(request);
    return static_cast<std::int64_t>(backend);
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
