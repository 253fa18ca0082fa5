// The fast path that nn.TransformerEncoder and nn.MultiheadAttention take in eval mode, without gradients.

#include <ATen/SDPBackend.h>

#include "device/memory/storage.h"
#include "device/rules/rules.h"

namespace dryfit::device {
namespace {

/// [batch, length, width] as [batch, heads, length, width / heads].
at::Tensor split_heads(const at::Tensor& tokens, std::int64_t heads) {
  return tokens.unflatten(2, {heads, tokens.size(2) / heads}).transpose(1, 2);
}

bool takes_fused_attention(const Call& call) {
  const at::Tensor tokens = call.tensor("query");
  const std::int64_t heads = call.integer("num_head");
  const bool is_self_attention = tokens.is_same(call.tensor("key")) && tokens.is_same(call.tensor("value"));
  if (!is_self_attention || call.tensor("mask").defined() || call.flag("need_weights") || tokens.dim() != 3 ||
      heads < 1 || tokens.size(2) % (8 * heads) != 0) {
    return false;
  }
  const at::Tensor model = split_heads(tokens, heads);
  return static_cast<at::SDPBackend>(at::_fused_sdp_choice(model, model, model)) != at::SDPBackend::math;
}

// Where it cannot use a fused kernel, it makes the same calls as on the CPU.
void multi_head_attention(Call& call) {
  if (!takes_fused_attention(call)) {
    decompose(call, c10::DispatchKey::CPU);
    return;
  }
  std::vector<at::Tensor> parts =
      at::linear(call.tensor("query"), call.tensor("qkv_weight"), call.tensor("qkv_bias")).chunk(3, -1);
  for (at::Tensor& part : parts) part = split_heads(part, call.integer("num_head"));
  const at::Tensor attended = at::scaled_dot_product_attention(parts[0], parts[1], parts[2]);
  call.returns({at::linear(attended.transpose(1, 2).flatten(2), call.tensor("proj_weight"), call.tensor("proj_bias")),
                at::Tensor()});
  call.decomposed();
}

// Queries, keys and values come back as thirds of one tensor.
void separate_projections(Call& call) {
  const at::Tensor packed = call.tensor("qkv");
  const std::int64_t heads = call.integer("num_heads");
  const at::Tensor all =
      make_tensor({3, packed.size(0), heads, packed.size(1), packed.size(2) / 3 / heads}, packed.scalar_type());
  call.returns({all[0], all[1], all[2]});
}

// The kernel holds a row in one warp. Other cases fill a copy, and take an ordinary softmax of that.
void masked_softmax(Call& call) {
  const at::Tensor scores = call.tensor("self");
  const at::Tensor mask = call.tensor("mask");
  const std::int64_t row = scores.size(call.argument("dim").toOptional<std::int64_t>().value_or(-1));
  const bool is_length_by_length =
      call.argument("mask_type").toOptional<std::int64_t>() == 0 && mask.dim() < scores.dim();
  const bool fits_warp = row <= 1024 && row * scores.element_size() <= 4096;
  call.output_like(scores);
  if (fits_warp && mask.is_contiguous() && !is_length_by_length) return;
  for (int copy = 0; copy < 2; ++copy) call.scratch(scores.numel() * scores.element_size());
}

// True would send the batch through nested tensors, whose sizes need real data.
void is_padded_at_the_end(Call& call) {
  call.result(false);
  call.assume("nn.TransformerEncoder computes its padding too, where in eval mode it could skip it and need less.");
}

}  // namespace

void add_encoder_rules(RuleTable& table) {
  table.add({"_transformer_encoder_layer_fwd.default"},
            {.run = [](Call& call) { decompose(call, c10::DispatchKey::CPU); }});
  table.add({"_native_multi_head_attention.default"}, {.run = multi_head_attention});
  table.add({"_transform_bias_rescale_qkv.default"}, {.run = separate_projections});
  table.add({"_masked_softmax.default"}, {.run = masked_softmax, .kind = KernelKind::normalization});
  table.add({"_nested_tensor_from_mask_left_aligned"}, {.run = is_padded_at_the_end});
}

}  // namespace dryfit::device
