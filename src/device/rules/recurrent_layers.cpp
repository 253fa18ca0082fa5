// The way from torch.lstm and its kin to `_cudnn_rnn`. That code lives in torch's CUDA library and calls cuDNN itself,
// so both builds need this copy of its role.

#include <ATen/autocast_mode.h>
#include <ATen/native/RNN.h>

#include "device/dispatch/quiet.h"
#include "device/hooks/installation.h"
#include "device/rules/recurrent.h"
#include "device/session.h"

namespace dryfit::device {
namespace {

using at::Tensor;
using at::TensorList;

struct Settings {
  std::int64_t layers;
  double dropout;
  bool train;
  bool bidirectional;
  bool batch_first = false;
  std::vector<std::int64_t> batch_sizes;
};

std::tuple<Tensor, Tensor, Tensor> run(Cell cell, const Tensor& input, const Tensor& state, const Tensor& cell_state,
                                       TensorList weights, const Settings& settings) {
  const std::int64_t per_layer = std::ssize(weights) / (settings.layers * (settings.bidirectional ? 2 : 1));
  const std::int64_t hidden = (cell_state.defined() ? cell_state : state).size(2);
  const std::int64_t projection = state.size(2) == hidden ? 0 : state.size(2);
  const Tensor buffer = WeightLayout(weights.vec(), per_layer).existing_buffer();
  const auto results = at::_cudnn_rnn(input, weights, per_layer, buffer, state, cell_state, static_cast<int>(cell),
                                      hidden, projection, settings.layers, settings.batch_first, settings.dropout,
                                      settings.train, settings.bidirectional, settings.batch_sizes, std::nullopt);
  return {std::get<0>(results), std::get<1>(results), std::get<2>(results)};
}

std::vector<std::int64_t> as_list(const Tensor& batch_sizes) {
  return {batch_sizes.const_data_ptr<std::int64_t>(), batch_sizes.const_data_ptr<std::int64_t>() + batch_sizes.numel()};
}

void lstm(Tensor& output, Tensor& state, Tensor& cell_state, const Tensor& input, TensorList states, TensorList weights,
          bool /*has_biases*/, std::int64_t layers, double dropout, bool train, bool bidirectional, bool batch_first) {
  std::tie(output, state, cell_state) =
      run(Cell::lstm, input, states[0], states[1], weights, {layers, dropout, train, bidirectional, batch_first});
}

void packed_lstm(Tensor& output, Tensor& state, Tensor& cell_state, const Tensor& input, const Tensor& batch_sizes,
                 TensorList states, TensorList weights, bool /*has_biases*/, std::int64_t layers, double dropout,
                 bool train, bool bidirectional) {
  std::tie(output, state, cell_state) = run(Cell::lstm, input, states[0], states[1], weights,
                                            {layers, dropout, train, bidirectional, false, as_list(batch_sizes)});
}

template <Cell kCell>
void one_state(Tensor& output, Tensor& state, const Tensor& input, const Tensor& initial, TensorList weights,
               bool /*has_biases*/, std::int64_t layers, double dropout, bool train, bool bidirectional,
               bool batch_first) {
  std::tie(output, state, std::ignore) =
      run(kCell, input, initial, {}, weights, {layers, dropout, train, bidirectional, batch_first});
}

template <Cell kCell>
void packed_one_state(Tensor& output, Tensor& state, const Tensor& input, const Tensor& batch_sizes,
                      const Tensor& initial, TensorList weights, bool /*has_biases*/, std::int64_t layers,
                      double dropout, bool train, bool bidirectional) {
  std::tie(output, state, std::ignore) =
      run(kCell, input, initial, {}, weights, {layers, dropout, train, bidirectional, false, as_list(batch_sizes)});
}

// Under autocast the network runs in fp16, whichever dtype autocast was given, on a fresh flat copy of the weights.
void autocast_network(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastCUDA);
  const std::size_t first = stack->size() - handle.schema().arguments().size();
  const auto argument = [&](const char* name) -> c10::IValue& {
    return stack->at(first + handle.schema().argumentIndexWithName(name).value_or(stack->size()));
  };
  const std::vector<Tensor> weights = argument("weight").toTensorVector();
  if (at::autocast::is_eligible(weights.at(0)) && weights[0].scalar_type() != at::kHalf) {
    const WeightLayout layout(weights, argument("weight_stride0").toInt());
    const Tensor buffer = layout.flatten(at::kHalf);
    argument("weight") = layout.views_of(buffer);
    argument("weight_buf") = buffer.detach();
  }
  for (const char* name : {"cx", "hx", "input"}) {
    if (argument(name).isTensor()) argument(name) = at::autocast::cached_cast(at::kHalf, argument(name).toTensor());
  }
  handle.callBoxed(stack);
}

}  // namespace

void install_recurrent_layers(Installation& installation) {
  installation.replace_stub(at::native::lstm_cudnn_stub, lstm);
  installation.replace_stub(at::native::lstm_packed_cudnn_stub, packed_lstm);
  installation.replace_stub(at::native::gru_cudnn_stub, one_state<Cell::gru>);
  installation.replace_stub(at::native::gru_packed_cudnn_stub, packed_one_state<Cell::gru>);
  installation.replace_stub(at::native::rnn_tanh_cudnn_stub, one_state<Cell::tanh>);
  installation.replace_stub(at::native::rnn_tanh_packed_cudnn_stub, packed_one_state<Cell::tanh>);
  installation.replace_stub(at::native::rnn_relu_cudnn_stub, one_state<Cell::relu>);
  installation.replace_stub(at::native::rnn_relu_packed_cudnn_stub, packed_one_state<Cell::relu>);
  const Quiet quiet;
  installation.keep(c10::Dispatcher::singleton().registerImpl(
      {"aten::_cudnn_rnn", ""}, c10::DispatchKey::AutocastCUDA,
      c10::KernelFunction::makeFromBoxedFunction<autocast_network>(), std::nullopt, nullptr, "dryfit"));
}

}  // namespace dryfit::device
