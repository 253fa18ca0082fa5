// The fused attention kernels. Their tensors are [batch, heads, length, width].

#include "device/rules/attention.h"

#include "compat/behaviour.h"
#include "core/timing/flops.h"
#include "device/session.h"

namespace dryfit::device {
namespace {

/// The operations beneath scaled_dot_product_attention, which torch's CausalBias calls, have the length before the
/// heads.
bool has_length_first(const Call& call) { return call.named("is_causal").isNone(); }

/// From that order to ours, or back.
at::Tensor in_other_order(const Call& call, const at::Tensor& tensor) {
  return has_length_first(call) ? tensor.transpose(1, 2) : tensor;
}

struct Attention {
  explicit Attention(const Call& call)
      : query(in_other_order(call, call.tensor("query"))),
        key(in_other_order(call, call.tensor("key"))),
        value(in_other_order(call, call.tensor("value"))),
        heads(query.size(0) * query.size(1)),
        queries(query.size(2)),
        keys(key.size(2)),
        width(query.size(3)),
        value_width(value.size(3)),
        dropout(call.named("dropout_p").toDouble()) {
    TORCH_CHECK(value.size(2) == keys, "Expected key and value to have the same length, but got ", keys, " and ",
                value.size(2));
  }

  void count_work(Call& call, int passes) const {
    Work& work = call.work();
    work.flops = passes * flops::attention(heads, queries, keys, width, value_width);
    work.backward = passes > 1;
    work.matrix = {heads, queries, keys, width};
    work.causal = has_length_first(call) ? call.integer("custom_mask_type") != 0 : call.flag("is_causal");
    work.arithmetic = arithmetic_for(call.gpu(), query.scalar_type(), /*allows_tf32=*/false);
  }

  // Shared key and value heads get a gradient for each query head, which is then summed.
  void take_gradients_for_each_head(Call& call) const {
    if (key.size(1) == query.size(1)) return;
    for (const std::int64_t each : {width, value_width}) call.scratch(heads * keys * each * key.element_size());
  }

  at::Tensor query, key, value;
  std::int64_t heads;  ///< Over the whole batch.
  std::int64_t queries, keys, width, value_width;
  double dropout;
};

/// A tensor that is dense with its heads inside its length.
at::Tensor heads_inside(const at::Tensor& model, std::int64_t width) {
  return make_tensor({model.size(0), model.size(2), model.size(1), width}, model.scalar_type()).transpose(1, 2);
}

at::Tensor with_heads_inside(const at::Tensor& tensor) { return tensor.transpose(1, 2).contiguous(); }

at::Tensor log_sum_exp(const Attention& shape, std::int64_t length) {
  return make_tensor({shape.query.size(0), shape.query.size(1), length}, at::kFloat);
}

std::int64_t flash_padded_width(std::int64_t width) { return round_up(width, width <= 128 ? 32 : 64); }

// With too little work to fill the GPU, the keys are split among thread blocks: the fewest that nearly fill it best.
std::int64_t flash_key_splits(const Attention& shape, int multiprocessors) {
  const bool folds_groups = shape.queries == 1 && shape.query.size(1) > shape.key.size(1);
  const std::int64_t groups = folds_groups ? shape.query.size(1) / shape.key.size(1) : 1;
  const std::int64_t tiles = shape.heads / groups * ceil_div(shape.queries * groups, 64);
  const std::int64_t slots = 2 * std::int64_t{multiprocessors};
  if (shape.dropout > 0 || 5 * tiles >= 4 * slots) return 1;
  const std::int64_t key_tiles = ceil_div(shape.keys, shape.width <= 64 ? 256 : (shape.width <= 128 ? 128 : 64));
  std::vector<double> occupancy;
  for (std::int64_t splits = 1; splits <= std::min({std::int64_t{128}, slots, key_tiles}); ++splits) {
    const bool is_distinct = splits == 1 || ceil_div(key_tiles, splits) != ceil_div(key_tiles, splits - 1);
    const double waves = static_cast<double>(tiles * splits) / static_cast<double>(slots);
    occupancy.push_back(is_distinct ? waves / std::ceil(waves) : 0);
  }
  const double enough = 0.85 * std::ranges::max(occupancy);
  return 1 + (std::ranges::find_if(occupancy, [&](double share) { return share >= enough; }) - occupancy.begin());
}

void flash(Call& call) {
  const Attention shape(call);
  const at::Tensor output = at::empty_like(shape.query);
  const at::Tensor sums = log_sum_exp(shape, shape.queries);
  if (const std::int64_t splits = flash_key_splits(shape, call.gpu().multiprocessors); splits > 1) {
    call.scratch(4 * splits * shape.heads * shape.queries);
    call.scratch(4 * splits * shape.heads * shape.queries * flash_padded_width(shape.width));
  }
  call.returns({output, sums, at::Tensor(), at::Tensor(), shape.queries, shape.keys, make_tensor({2}, at::kUInt64),
                make_tensor({}, at::kUInt64), make_tensor({0}, output.scalar_type())});
  if (shape.dropout > 0) call.scratch(16);  // It makes its random state a second time.
  shape.count_work(call, 1);
}

void flash_backward(Call& call) {
  const Attention shape(call);
  const at::Tensor gradient = with_heads_inside(call.tensor("grad_out"));
  const at::Tensor output = with_heads_inside(call.tensor("out"));
  for (const at::Tensor& input : {shape.query, shape.key, shape.value}) call.output_like(input);
  const std::int64_t rows = shape.heads * round_up(shape.queries, 128);
  const std::int64_t copies =
      at::globalContext().deterministicAlgorithms() ? ceil_div(call.gpu().multiprocessors, shape.heads) : 1;
  call.scratch(4 * rows);
  call.scratch(4 * rows * flash_padded_width(shape.width) * copies);
  shape.take_gradients_for_each_head(call);
  shape.count_work(call, 2);
  call.work().launches = 3;
}

void efficient(Call& call) {
  const Attention shape(call);
  const at::Tensor bias = call.tensor("attn_bias|bias");
  TORCH_CHECK(!bias.defined() || bias.scalar_type() == shape.query.scalar_type(),
              "invalid dtype for bias - should match query's dtype");
  const bool on_gpu = compat::kEfficientSeedOnGpu && shape.dropout == 0;
  const auto seed = [&] { return on_gpu ? make_tensor({}, at::kLong) : at::zeros({}, at::kLong); };
  const std::array seeds = {seed(), seed()};
  call.returns({in_other_order(call, heads_inside(shape.query, shape.value_width)),
                log_sum_exp(shape, call.flag("compute_log_sumexp") ? round_up(shape.queries, 32) : 0), seeds[0],
                seeds[1]});
  if (has_length_first(call)) {
    call.result(shape.queries);
    call.result(shape.keys);
  }
  if (is_half(shape.query.scalar_type()) && std::max(shape.width, shape.value_width) > 128) {
    call.scratch(4 * shape.heads * shape.queries * shape.value_width);
  }
  shape.count_work(call, 1);
  call.work().form = KernelForm::efficient_attention;
}

/// The queries and keys that one thread block takes in the efficient backward kernel. Shared memory decides it.
std::pair<std::int64_t, std::int64_t> efficient_tile(const Attention& shape, int architecture) {
  const std::int64_t widest = std::max(shape.width, shape.value_width);
  const bool large_shared_memory = architecture == 80 || architecture / 10 == 9 || architecture / 10 == 10;
  if (widest <= 64 || architecture < 70) return {64, 64};
  if (!is_half(shape.query.scalar_type())) return {large_shared_memory ? 128 : 64, 64};
  if (widest > 128 || architecture < 80) return {128, 64};
  if (large_shared_memory) return {128, 128};
  return {widest <= 96 && shape.dropout == 0 && architecture < 90 ? 128 : 64, 64};
}

std::int64_t efficient_workspace_bytes(const Attention& shape, int architecture) {
  const bool half = is_half(shape.query.scalar_type());
  if (!half && architecture < 70) return 0;
  const auto [tall, wide] = efficient_tile(shape, architecture);
  std::int64_t floats = ceil_div(shape.queries, tall) * ceil_div(shape.width, wide) * ((tall * wide) + 4);
  if (half && std::max(shape.width, shape.value_width) > tall) {
    const bool splits_keys = !at::globalContext().deterministicAlgorithms() && architecture >= 70;
    const std::int64_t splits =
        splits_keys ? std::max<std::int64_t>(std::min(ceil_div(shape.keys, wide), 200 / shape.heads), 1) : 1;
    floats += splits * wide * (round_up(shape.width, tall) + round_up(shape.value_width, tall));
  }
  return 4 * shape.heads * floats;
}

void efficient_backward(Call& call) {
  const Attention shape(call);
  const at::Tensor gradient = with_heads_inside(in_other_order(call, call.tensor("grad_out_")));
  for (const at::Tensor& input : {shape.query, shape.key, shape.value}) {
    call.result(in_other_order(call, heads_inside(input, input.size(3))));
  }
  shape.take_gradients_for_each_head(call);
  at::Tensor bias_gradient;
  const bool wants_bias = has_length_first(call) ? call.flag("bias_requires_grad") : call.flag("grad_input_mask", 3);
  if (wants_bias && call.tensor("attn_bias|bias").defined()) {
    bias_gradient = make_tensor({shape.query.size(0), shape.query.size(1), shape.queries, round_up(shape.keys, 16)},
                                shape.query.scalar_type())
                        .narrow(3, 0, shape.keys);
  }
  call.result(bias_gradient);
  const std::int64_t row_sums = 4 * shape.heads * shape.queries;
  {
    // In fp32 the row sums of gradient times output are formed by ordinary operations.
    const bool in_kernel = is_half(shape.query.scalar_type());
    const c10::DataPtr products = temporary(in_kernel ? 0 : row_sums * shape.value_width);
    const c10::DataPtr sums = temporary(in_kernel ? 0 : row_sums);
    call.scratch(row_sums);
  }
  call.scratch(efficient_workspace_bytes(shape, call.gpu().architecture()));
  shape.count_work(call, 2);
  call.work().form = KernelForm::efficient_attention;
  call.work().launches = 3;
}

void cudnn(Call& call) {
  const Attention shape(call);
  const at::Tensor seed = make_tensor({}, at::kLong);
  const at::Tensor offset = make_tensor({}, at::kLong);
  at::DimVector sizes(shape.query.sizes());
  sizes.back() = shape.value_width;
  const at::Tensor output =
      make_tensor(sizes, at::infer_dense_strides(sizes, shape.query.strides()), shape.query.scalar_type());
  call.returns({output, call.flag("compute_log_sumexp") ? log_sum_exp(shape, shape.queries).unsqueeze(3) : at::Tensor(),
                at::Tensor(), at::Tensor(), shape.queries, shape.keys, seed, offset, at::Tensor()});
  call.work().by_cudnn = true;
  shape.count_work(call, 1);
}

void cudnn_backward(Call& call) {
  const Attention shape(call);
  for (const at::Tensor& input : {shape.query, shape.key, shape.value}) call.output_like(input);
  if (call.tensor("grad_out").stride(3) != 1) call.contiguous("grad_out");
  const bool sums_in_place = call.gpu().architecture() / 10 == 10 && shape.width == 256;
  call.scratch(4 * shape.heads * shape.queries * (sums_in_place ? 1 : shape.width + 1));
  recorder().assume_throughout("cuDNN's attention takes, as workspace, an fp32 gradient of the queries and no more.",
                               "the least workspace for cuDNN's attention");
  call.work().by_cudnn = true;
  shape.count_work(call, 2);
  call.work().launches = 3;
}

// Sequences that are packed end to end have lengths that only the data knows.
Rule for_equal_lengths(void (*run)(Call&)) {
  return {.run = [run](Call& call) { call.tensor("cu_seqlens_q").defined() ? count_results_only(call) : run(call); },
          .kind = KernelKind::attention};
}

}  // namespace

void add_attention_rules(RuleTable& table) {
  const auto add = [&](std::string_view name, void (*run)(Call&)) {
    table.add({fmt::format("_scaled_dot_product_{}.default", name)}, {.run = run, .kind = KernelKind::attention});
  };
  add("flash_attention", flash);
  add("flash_attention_backward", flash_backward);
  add("efficient_attention", efficient);
  add("efficient_attention_backward", efficient_backward);
  add("cudnn_attention", cudnn);
  add("cudnn_attention_backward", cudnn_backward);
  table.add({"_efficient_attention_forward.default"}, for_equal_lengths(efficient));
  table.add({"_efficient_attention_backward.default"}, for_equal_lengths(efficient_backward));
  table.add({"_fused_sdp_choice"}, {.run = choose_attention_backend});
}

}  // namespace dryfit::device
