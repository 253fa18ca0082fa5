// cuDNN's recurrent networks, and torch's fused cells.

#include "device/rules/recurrent.h"

#include "core/timing/flops.h"
#include "device/session.h"

namespace dryfit::device {

WeightLayout::WeightLayout(std::vector<at::Tensor> weights, std::int64_t per_layer)
    : weights_(std::move(weights)), offsets_(weights_.size()) {
  for (const std::int64_t rank : {2, 1}) {
    for (std::size_t index = 0; index < weights_.size(); ++index) {
      if (weights_[index].dim() != rank) continue;
      offsets_[index] = std::exchange(elements_, elements_ + weights_[index].numel());
    }
  }
  const bool has_biases = per_layer >= 4;
  // cuDNN keeps room for both biases even when the layer has none.
  if (!has_biases) elements_ += 2 * weights_.at(0).size(0) * std::ssize(weights_) / per_layer;
}

std::vector<at::Tensor> WeightLayout::views_of(const at::Tensor& buffer) const {
  std::vector<at::Tensor> views;
  views.reserve(weights_.size());
  for (std::size_t index = 0; index < weights_.size(); ++index) views.push_back(view_of(buffer, index));
  return views;
}

at::Tensor WeightLayout::view_of(const at::Tensor& buffer, std::size_t index) const {
  return buffer.narrow(0, offsets_[index], weights_[index].numel()).view(weights_[index].sizes());
}

at::Tensor WeightLayout::flatten(c10::ScalarType dtype) const {
  at::Tensor buffer = at::zeros({elements_}, weights_[0].options().dtype(dtype));
  for (std::size_t index = 0; index < weights_.size(); ++index) view_of(buffer, index).copy_(weights_[index]);
  return buffer;
}

at::Tensor WeightLayout::existing_buffer() const {
  const at::Tensor& first = weights_[0];
  for (std::size_t index = 0; index < weights_.size(); ++index) {
    if (!weights_[index].is_alias_of(first) || weights_[index].storage_offset() != offsets_[index]) return {};
  }
  if (std::cmp_less(first.storage().nbytes(), elements_ * first.element_size())) return {};
  return at::empty({0}, first.options()).set_(first.storage(), 0, {elements_}, {1});
}

namespace {

struct Network {
  explicit Network(const Call& call)
      : input(call.tensor("input")),
        layout(call.tensors("weight"), call.integer("weight_stride0")),
        cell(static_cast<Cell>(call.integer("mode"))),
        hidden(call.integer("hidden_size")),
        layers(call.integer("num_layers")),
        directions(call.flag("bidirectional") ? 2 : 1),
        packed(!call.named("batch_sizes").toListRef().empty()),
        batch_first(call.flag("batch_first") && !packed),
        tokens(input.numel() / std::max<std::int64_t>(input.size(-1), 1)) {
    for (const at::Tensor& weight : call.tensors("weight")) {
      TORCH_CHECK(weight.scalar_type() == input.scalar_type(),
                  "Input and parameter tensors are not the same dtype, found input "
                  "tensor with ",
                  input.scalar_type(), " and parameter tensor with ", weight.scalar_type());
      if (weight.dim() == 2) matrix_elements += elements(weight);
    }
    TORCH_CHECK(input.size(-1) == call.tensors("weight").at(0).size(1),
                "input.size(-1) must be equal to input_size. Expected ", call.tensors("weight")[0].size(1), ", got ",
                input.size(-1));
  }

  [[nodiscard]] at::Tensor time_major(const at::Tensor& tensor) const {
    return batch_first ? tensor.transpose(0, 1) : tensor;
  }

  [[nodiscard]] at::Tensor sequence(std::int64_t width) const {
    at::DimVector sizes(time_major(input).sizes());
    sizes.back() = width;
    return time_major(make_tensor(sizes, input.scalar_type()));
  }

  [[nodiscard]] std::int64_t gates() const { return cell == Cell::lstm ? 4 : (cell == Cell::gru ? 3 : 1); }
  [[nodiscard]] std::int64_t state_bytes() const { return tokens * hidden * directions * input.element_size(); }

  // What backward needs of each layer: the gates, the cell's state or the GRU's recurrent products, and the output,
  // which for the last layer is the returned tensor.
  [[nodiscard]] std::int64_t reserve_bytes() const {
    const std::int64_t per_layer = cell == Cell::lstm ? 6 : (cell == Cell::gru ? 7 : 2);
    return state_bytes() * ((per_layer * layers) - 1);
  }

  // A rearranged copy of the weights, and one layer's gates for the whole sequence.
  [[nodiscard]] std::int64_t workspace_bytes() const {
    return (layout.elements() * input.element_size()) + (gates() * state_bytes());
  }

  void count_work(Call& call, int passes) const {
    Work& work = call.work();
    work.flops = passes * flops::shared_weights(tokens, matrix_elements);
    const std::int64_t steps = packed ? std::ssize(call.named("batch_sizes").toListRef()) : time_major(input).size(0);
    work.matrix = {directions, tokens / std::max<std::int64_t>(steps, 1), gates() * hidden, hidden};
    work.launches = 2 * steps * layers;
    work.arithmetic = arithmetic_for(call.gpu(), input.scalar_type(), cudnn_allows_tf32());
    recorder().assume_throughout(
        "cuDNN's RNN reserve space and workspace are not documented; they are sized from what the cells must keep.");
  }

  at::Tensor input;
  WeightLayout layout;
  Cell cell;
  std::int64_t hidden, layers, directions;
  bool packed, batch_first;
  std::int64_t tokens;
  double matrix_elements = 0;
};

void forward(Call& call) {
  const Network network(call);
  const at::Tensor state = call.tensor("hx");
  const at::Tensor dense_input = network.time_major(network.input).contiguous();
  call.result(network.sequence(network.directions * state.size(-1)));
  call.output(state.sizes(), state.scalar_type());
  call.output(call.tensor("cx").defined() ? call.tensor("cx").sizes() : c10::IntArrayRef({std::int64_t{0}}),
              state.scalar_type());
  const at::Tensor buffer =
      call.tensor("weight_buf").defined() ? call.tensor("weight_buf") : network.layout.flatten(state.scalar_type());
  call.scratch(network.workspace_bytes());
  call.output({call.flag("train") ? network.reserve_bytes() : 0}, at::kByte);
  call.result(buffer);
  network.count_work(call, 1);
  call.keep_values();  // The buffer is an input, and the rest are still blank, which reads as unknown.
}

void backward(Call& call) {
  TORCH_CHECK(call.flag("train"), "cudnn RNN backward can only be called in training mode");
  const Network network(call);
  const auto or_zeros = [&](const char* gradient, const char* value) {
    return call.tensor(gradient).defined() || !call.tensor(value).defined()
               ? call.tensor(gradient)
               : at::zeros_like(call.tensor(value), c10::MemoryFormat::Contiguous);
  };
  const std::array gradients = {or_zeros("grad_output", "output"), or_zeros("grad_hy", "hx"),
                                or_zeros("grad_cy", "cx")};
  {
    const at::Tensor dense_input = network.time_major(network.input).contiguous();
    const at::Tensor dense_gradient = network.time_major(gradients[0]).contiguous();
    call.result(network.sequence(network.input.size(-1)));
    call.output_like(call.tensor("hx"));
    call.output_like(call.tensor("cx"));
    const c10::DataPtr workspace = temporary(network.workspace_bytes());
  }
  const bool wants_weights = call.flag("output_mask", 3);
  std::vector<at::Tensor> weight_gradients;
  if (wants_weights) {
    const at::Tensor dense_input = network.time_major(network.input).contiguous();
    weight_gradients = network.layout.views_of(at::zeros({network.layout.elements()}, network.input.options()));
    const c10::DataPtr workspace = temporary(network.workspace_bytes());
  }
  call.result(weight_gradients);
  network.count_work(call, wants_weights ? 2 : 1);
  call.work().weight_gradient_flops = wants_weights ? call.work().flops / 2 : 0;
}

void flatten_weights(Call& call) {
  const std::vector<at::Tensor> weights = call.tensors("weight_arr");
  const WeightLayout layout(weights, call.integer("weight_stride0"));
  const at::Tensor buffer = layout.flatten(weights.at(0).scalar_type());
  const std::vector<at::Tensor> views = layout.views_of(buffer);
  for (std::size_t index = 0; index < views.size(); ++index) weights[index].set_(views[index]);
  call.result(buffer);
  call.decomposed();
}

void lstm_cell(Call& call) {
  const at::Tensor gates = at::empty_like(call.tensor("input_gates"), c10::MemoryFormat::Contiguous);
  call.output_like(call.tensor("cx"));
  call.output_like(call.tensor("cx"));
  call.result(gates);
}

void lstm_cell_backward(Call& call) {
  const at::Tensor gates = call.output_like(call.tensor("workspace"));
  call.output_like(call.tensor("cx"));
  call.result(call.flag("has_bias") ? gates.sum(0) : at::Tensor());
}

void gru_cell(Call& call) {
  const at::Tensor state = call.tensor("hx");
  const at::Tensor kept = make_tensor({state.size(0), 5 * state.size(1)}, state.scalar_type());
  call.output_like(state);
  call.result(kept);
}

void gru_cell_backward(Call& call) {
  const at::Tensor gradient = call.tensor("grad_hy");
  const at::Tensor input_gates = call.output({gradient.size(0), 3 * gradient.size(1)}, gradient.scalar_type());
  const at::Tensor hidden_gates = call.output_like(input_gates);
  call.output(gradient.sizes(), gradient.scalar_type());
  for (const at::Tensor& gates : {input_gates, hidden_gates})
    call.result(call.flag("has_bias") ? gates.sum(0) : at::Tensor());
}

}  // namespace

void add_recurrent_rules(RuleTable& table) {
  table.add({"_cudnn_rnn.default"}, {.run = forward, .kind = KernelKind::recurrent});
  table.add({"_cudnn_rnn_backward.default"}, {.run = backward, .kind = KernelKind::recurrent});
  table.add({"_cudnn_rnn_flatten_weight.default"}, {.run = flatten_weights});
  table.add({"_thnn_fused_lstm_cell.default"}, {.run = lstm_cell});
  table.add({"_thnn_fused_lstm_cell_backward_impl.default"}, {.run = lstm_cell_backward});
  table.add({"_thnn_fused_gru_cell.default"}, {.run = gru_cell});
  table.add({"_thnn_fused_gru_cell_backward.default"}, {.run = gru_cell_backward});
}

}  // namespace dryfit::device
