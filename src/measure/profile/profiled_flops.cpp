#include "measure/profile/profiled_flops.h"

#include <c10/util/accumulate.h>

#include "core/timing/flops.h"

namespace dryfit::profiling {
namespace {

using Shape = c10::IntArrayRef;

double elements_of(Shape shape) { return static_cast<double>(c10::multiply_integers(shape)); }

double product_flops(Shape left, Shape right) {
  if (left.empty() || right.empty()) return 0;
  const std::int64_t rows = c10::multiply_integers(left.slice(0, left.size() - 1));
  return MatrixShape{1, rows, right.size() > 1 ? right.back() : 1, left.back()}.flops();
}

/// `positions` is the shape of the output or, for a transposed convolution, of the input.
double convolution_flops(Shape positions, Shape weight) {
  if (positions.size() < 3) return 0;
  return flops::shared_weights(positions[0] * c10::multiply_integers(positions.slice(2)), elements_of(weight));
}

double convolution_forward(const Event& event) {
  const auto arguments = event.concreteInputs();
  if (arguments.size() < 7 || !arguments[6].isBool()) return 0;
  std::vector<std::int64_t> positions = event.shapes()[0];
  const Shape weight = event.shapes()[1];
  if (weight.size() != positions.size()) return 0;
  for (std::size_t dim = 2; dim < positions.size() && !arguments[6].toBool(); ++dim) {
    const auto setting = [&](std::size_t index) {
      const auto values = arguments[index].toListRef();
      return values[std::min(dim - 2, values.size() - 1)].toInt();
    };
    positions[dim] = ((positions[dim] + (2 * setting(4)) - (setting(5) * (weight[dim] - 1)) - 1) /
                      std::max<std::int64_t>(setting(3), 1)) +
                     1;
  }
  return convolution_flops(positions, weight);
}

double convolution_backward(const Event& event) {
  const auto arguments = event.concreteInputs();
  if (arguments.size() < 11 || !arguments[7].isBool() || !arguments[10].isList()) return 0;
  const auto wanted = arguments[10].toListRef();
  return convolution_flops(event.shapes()[arguments[7].toBool() ? 1 : 0], event.shapes()[2]) *
         (static_cast<int>(wanted[0].toBool()) + static_cast<int>(wanted[1].toBool()));
}

double attention_flops(c10::ArrayRef<std::vector<std::int64_t>> shapes, bool backward) {
  const Shape query = shapes[backward ? 1 : 0];
  const Shape value = shapes[backward ? 3 : 2];
  if (query.size() < 2 || value.size() < 2) return 0;
  const std::int64_t heads = c10::multiply_integers(query.slice(0, query.size() - 2));
  return (backward ? 2 : 1) *
         flops::attention(heads, query[query.size() - 2], value[value.size() - 2], query.back(), value.back());
}

}  // namespace

double flops_of(std::string_view name, const Event& event) {
  const auto shapes = event.shapes();
  if (shapes.size() < 2 || !name.starts_with("aten::")) return 0;
  name.remove_prefix(std::string_view("aten::").size());
  const auto is_any = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, name) != names.end();
  };
  if (is_any({"mm", "bmm", "dot", "vdot"})) return product_flops(shapes[0], shapes[1]);
  if (shapes.size() < 4) return 0;
  if (is_any({"addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_", "addbmm", "addbmm_", "addmv", "addmv_"})) {
    return product_flops(shapes[1], shapes[2]);
  }
  if (name == "convolution") return convolution_forward(event);
  if (name == "convolution_backward") return convolution_backward(event);
  if (name.starts_with("_scaled_dot_product_") && !name.ends_with("_math")) {
    return attention_flops(shapes, name.ends_with("_backward"));
  }
  if (name.starts_with("mkldnn_rnn_layer") && shapes[0].size() == 3) {
    return (name.ends_with("_backward") ? 2 : 1) *
           flops::shared_weights(shapes[0][0] * shapes[0][1], elements_of(shapes[1]) + elements_of(shapes[2]));
  }
  return 0;
}

}  // namespace dryfit::profiling
