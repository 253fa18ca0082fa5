// The bounds of each operation's results. One that is not listed has none.

#include <ATen/ATen.h>

#include <cmath>
#include <map>

#include "device/values/bounds.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace interval {

const c10::IValue& named(const Invocation& call, std::string_view name) {
  static const c10::IValue none;
  const std::optional<int> index = call.operation.handle.schema().argumentIndexWithName(name);
  return index ? call.arguments[*index] : none;
}

/// Of a number or a tensor, without reading more than one element.
Bounds stated(const c10::IValue& value) {
  if (value.isScalar() && !value.isComplexDouble()) return {value.toScalar().toDouble(), value.toScalar().toDouble()};
  if (!value.isTensor() || !value.toTensor().defined()) return {};
  const at::Tensor& tensor = value.toTensor();
  return tensor.is_cpu() && tensor.dim() == 0 ? bounds_of(tensor) : stated_bounds_of(tensor);
}

Bounds measured(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() ? bounds_of(value.toTensor()) : stated(value);
}

/// For the rules that look at real values, which is worth it only beside made-up ones that have bounds.
template <BoundsRule kRule>
Bounds if_any_is_bounded(const Invocation& call, std::size_t output) {
  bool is_bounded = false;
  for (const c10::IValue& argument : call.arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      is_bounded |= contents_of(tensor) > Contents::drawn && !stated_bounds_of(tensor).says_nothing();
    });
  }
  return is_bounded ? kRule(call, output) : Bounds{};
}

Bounds below(std::int64_t count) { return {0, static_cast<double>(std::max<std::int64_t>(count - 1, 0))}; }
Bounds negated(const Bounds& bounds) { return {-bounds.high, -bounds.low}; }
Bounds plus(const Bounds& one, const Bounds& other) { return {one.low + other.low, one.high + other.high}; }
Bounds flag(bool is_always, bool is_never) { return {is_always ? 1.0 : 0, is_never ? 0 : 1.0}; }

Bounds times(const Bounds& one, const Bounds& other) {
  const auto product = [](double left, double right) { return left == 0 || right == 0 ? 0 : left * right; };
  const auto [low, high] = std::minmax({product(one.low, other.low), product(one.low, other.high),
                                        product(one.high, other.low), product(one.high, other.high)});
  return {low, high};
}

const at::Tensor& input(const Invocation& call) { return call.arguments[0].toTensor(); }

Bounds position(const Invocation& call, std::size_t /*output*/) {
  const c10::IValue& dim = named(call, "dim");
  return below(dim.isInt() && input(call).dim() > 0 ? input(call).size(dim.toInt()) : input(call).numel());
}

Bounds same(const Invocation& call, std::size_t /*output*/) {
  const Bounds bounds = stated(call.arguments[0]);
  return {bounds.low, bounds.high};
}

Bounds selected(const Invocation& call, std::size_t /*output*/) { return measured(call.arguments[0]); }

Bounds values_and_positions(const Invocation& call, std::size_t output) {
  return output == 0 ? same(call, output) : position(call, output);
}

Bounds distinct(const Invocation& call, std::size_t output) {
  if (output == 0) return same(call, output);
  const bool are_counts = output == 2 || !named(call, "return_inverse").toBool();
  if (are_counts) return {1, static_cast<double>(input(call).numel()), true};
  return below(call.results[0].toTensor().numel());
}

Bounds joined(const Invocation& call, std::size_t /*output*/) {
  std::optional<Bounds> all;
  for_each_tensor(call.arguments[0], [&](const at::Tensor& part) {
    if (!all || !all->says_nothing()) all = all ? either(*all, bounds_of(part)) : bounds_of(part);
  });
  return all.value_or(Bounds{});
}

template <std::size_t kOne, std::size_t kOther>
Bounds one_of(const Invocation& call, std::size_t /*output*/) {
  if (named(call, "reduce").isString() || named(call, "accumulate").toOptional<bool>().value_or(false)) return {};
  return either(measured(call.arguments[kOne]), measured(call.arguments[kOther]));
}

template <int kSign>
Bounds sum_of_two(const Invocation& call, std::size_t /*output*/) {
  const Bounds other = times(measured(call.arguments[1]), stated(named(call, "alpha")));
  return plus(measured(call.arguments[0]), kSign > 0 ? other : negated(other));
}

Bounds product(const Invocation& call, std::size_t /*output*/) {
  return times(measured(call.arguments[0]), measured(call.arguments[1]));
}

Bounds quotient(const Invocation& call, std::size_t /*output*/) {
  const Bounds above = measured(call.arguments[0]);
  const Bounds under = measured(call.arguments[1]);
  if (under.low <= 0 || !under.is_finite()) return {};
  const Bounds exact{std::min(above.low / under.low, above.low / under.high),
                     std::max(above.high / under.low, above.high / under.high)};
  const bool rounds = named(call, "rounding_mode").isString() || call.operation.name.starts_with("floor");
  return rounds ? Bounds{std::floor(exact.low), std::trunc(exact.high)} : exact;
}

Bounds rest_of_division(const Invocation& call, std::size_t /*output*/) {
  const Bounds divisor = stated(call.arguments[1]);
  const bool is_whole = call.arguments[0].isTensor() && !input(call).is_floating_point();
  return divisor.low > 0 ? Bounds{0, std::ceil(divisor.high) - (is_whole ? 1 : 0)} : Bounds{};
}

Bounds magnitude(const Invocation& call, std::size_t /*output*/) {
  const Bounds bounds = stated(call.arguments[0]);
  return {std::max({0.0, bounds.low, -bounds.high}), std::max(bounds.high, -bounds.low)};
}

Bounds clamped(const Invocation& call, std::size_t output) {
  Bounds bounds = same(call, output);
  if (const c10::IValue& least = named(call, "min"); !least.isNone())
    bounds = {std::max(bounds.low, stated(least).low), std::max(bounds.high, stated(least).high)};
  if (const c10::IValue& most = named(call, "max"); !most.isNone())
    bounds = {std::min(bounds.low, stated(most).low), std::min(bounds.high, stated(most).high)};
  return bounds;
}

Bounds rounded(const Invocation& call, std::size_t output) {
  return {std::floor(same(call, output).low), std::ceil(same(call, output).high)};
}

// Sums of assumed choices, such as each expert's tokens, are taken to share out a total.
Bounds total(const Invocation& call, std::size_t output) {
  const auto sums = std::max<std::int64_t>(call.results[0].toTensor().numel(), 1);
  const double terms = static_cast<double>(input(call).numel()) / static_cast<double>(sums);
  Bounds bounds = times(same(call, output), {terms, terms});
  bounds.are_counts = sums > 1 && bounds.low == 0 && contents_of(input(call)) == Contents::typical;
  return bounds;
}

Bounds running_total(const Invocation& call, std::size_t output) {
  return times(same(call, output), {1, position(call, output).high + 1});
}

Bounds bins(const Invocation& call, std::size_t /*output*/) {
  const c10::IValue& weights = named(call, "weights");
  if (weights.isTensor() && weights.toTensor().defined()) return {};
  return {0, static_cast<double>(input(call).numel()), true};
}

// Training is assumed to be going well, so nothing is NaN or infinite. That is how isinf and isfinite ask.
Bounds equal(const Invocation& call, std::size_t /*output*/) {
  if (call.arguments[1].isTensor() && input(call).is_same(call.arguments[1].toTensor())) return {1, 1};
  const Bounds one = stated(call.arguments[0]);
  const Bounds other = stated(call.arguments[1]);
  return flag(one.is_certain() && other.is_certain() && one.low == other.low,
              one.high < other.low || other.high < one.low || other.low == Bounds::kEndless);
}

template <std::size_t kLeft, std::size_t kRight>
Bounds less(const Invocation& call, std::size_t /*output*/) {
  const Bounds left = stated(call.arguments[kLeft]);
  const Bounds right = stated(call.arguments[kRight]);
  return flag(left.high < right.low, left.low >= right.high);
}

template <std::size_t kArgument>
Bounds truth(const Invocation& call, std::size_t /*output*/) {
  return as_type(stated(call.arguments[kArgument]), at::kBool);
}

template <BoundsRule kRule>
Bounds opposite(const Invocation& call, std::size_t output) {
  return plus({1, 1}, negated(kRule(call, output)));
}

Bounds both(const Invocation& call, std::size_t output) {
  return times(truth<0>(call, output), truth<1>(call, output));
}
Bounds one_or_both(const Invocation& call, std::size_t output) {
  return as_type(plus(truth<0>(call, output), truth<1>(call, output)), at::kBool);
}

template <BoundsRule kRule>
Bounds of_flags(const Invocation& call, std::size_t output) {
  return call.results[0].toTensor().scalar_type() == at::kBool ? kRule(call, output) : Bounds{};
}

template <int kLow, int kHigh>
Bounds between(const Invocation& /*call*/, std::size_t /*output*/) {
  return {kLow, kHigh};
}

std::map<std::string_view, BoundsRule> make_table() {
  std::map<std::string_view, BoundsRule> table;
  const auto add = [&](std::initializer_list<std::string_view> names, BoundsRule rule) {
    for (const std::string_view name : names) table[name] = rule;
  };
  add({"argmax", "argmin"}, position);
  add({"max", "min", "sort", "topk", "median", "kthvalue", "mode"}, values_and_positions);
  add({"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}, distinct);
  add({"multinomial"}, [](const Invocation& call, std::size_t) { return below(input(call).size(-1)); });
  add({"searchsorted"}, [](const Invocation& call, std::size_t) { return below(input(call).size(-1) + 1); });
  add({"bucketize"},
      [](const Invocation& call, std::size_t) { return below(call.arguments[1].toTensor().numel() + 1); });
  add({"nonzero"}, [](const Invocation& call, std::size_t) {
    return below(input(call).dim() > 0 ? std::ranges::max(input(call).sizes()) : 1);
  });
  add({"amax", "amin", "aminmax", "mean", "flip", "roll", "upsample_nearest2d", "upsample_nearest3d"}, same);
  add({"index", "index_select", "gather", "take"}, if_any_is_bounded<selected>);
  add({"cat"}, if_any_is_bounded<joined>);
  add({"where"}, if_any_is_bounded<one_of<1, 2>>);
  add({"masked_fill", "_index_put_impl"}, if_any_is_bounded<one_of<0, 2>>);
  add({"scatter"}, if_any_is_bounded<one_of<0, 3>>);
  add({"maximum", "minimum"}, if_any_is_bounded<one_of<0, 1>>);
  add({"add"}, if_any_is_bounded<sum_of_two<1>>);
  add({"sub"}, if_any_is_bounded<sum_of_two<-1>>);
  add({"mul"}, if_any_is_bounded<product>);
  add({"div", "floor_divide"}, if_any_is_bounded<quotient>);
  add({"neg"}, [](const Invocation& call, std::size_t) { return negated(stated(call.arguments[0])); });
  add({"remainder"}, rest_of_division);
  add({"abs"}, magnitude);
  add({"clamp", "clamp_min", "clamp_max"}, clamped);
  add({"floor", "ceil", "round", "trunc"}, rounded);
  add({"sum"}, total);
  add({"cumsum"}, running_total);
  add({"bincount", "histc"}, bins);
  add({"sigmoid", "_softmax"}, between<0, 1>);
  add({"_log_softmax"}, [](const Invocation&, std::size_t) { return Bounds{.high = 0}; });
  add({"tanh", "sin", "cos"}, between<-1, 1>);
  add({"isnan", "isposinf"}, between<0, 0>);
  add({"eq"}, equal);
  add({"ne"}, opposite<equal>);
  add({"lt"}, less<0, 1>);
  add({"gt"}, less<1, 0>);
  add({"ge"}, opposite<less<0, 1>>);
  add({"le"}, opposite<less<1, 0>>);
  add({"any", "all"}, truth<0>);
  add({"logical_not", "bitwise_not"}, of_flags<opposite<truth<0>>>);
  add({"logical_and", "bitwise_and"}, of_flags<both>);
  add({"logical_or", "bitwise_or"}, of_flags<one_or_both>);
  return table;
}

}  // namespace interval

BoundsRule bounds_rule_for(std::string_view name) {
  constexpr std::string_view kAten = "aten::";
  static const std::map<std::string_view, BoundsRule> table = interval::make_table();
  const auto found = name.starts_with(kAten) ? table.find(name.substr(kAten.size())) : table.end();
  return found == table.end() ? nullptr : found->second;
}

}  // namespace dryfit::device
