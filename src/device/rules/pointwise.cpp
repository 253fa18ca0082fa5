// Elementwise operations whose shape function only Python has, and those that fill a tensor.

#include <ATen/TensorIterator.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/native/TypeProperties.h>

#include "device/dispatch/operation.h"
#include "device/rules/rules.h"
#include "device/session.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

using DtypeRule = c10::ScalarType (*)(c10::ScalarType);

c10::ScalarType same(c10::ScalarType dtype) { return dtype; }
c10::ScalarType boolean(c10::ScalarType /*dtype*/) { return at::kBool; }
c10::ScalarType real(c10::ScalarType dtype) { return c10::toRealValueType(dtype); }

/// Broadcasts the tensor arguments as TensorIterator does on a GPU, and promotes those from `first_promoted` on.
void broadcast(Call& call, DtypeRule dtype_rule, std::size_t first_promoted = 0) {
  call.infer([&] {
    const Operation& operation = call.invocation().operation;
    const std::size_t inputs = call.arguments().size() - (operation.has_out ? operation.destinations.size() : 0);
    at::native::ResultTypeState promotion;
    std::vector<at::Tensor> operands;
    for (std::size_t index = 0; index < inputs; ++index) {
      for_each_tensor(call.arguments()[index], [&](const at::Tensor& tensor) {
        operands.push_back(tensor);
        if (index >= first_promoted) promotion = at::native::update_result_type_state(tensor, promotion);
      });
    }
    at::TensorIteratorConfig config;
    config.check_all_same_dtype(false).check_all_same_device(false).add_owned_output(at::Tensor());
    config.declare_static_dtype_and_device(dtype_rule(at::native::result_type(promotion)), cuda_device());
    for (const at::Tensor& operand : operands) config.add_const_input(operand);
    return std::vector<c10::IValue>{config.build().output()};
  });
}

Rule pointwise(DtypeRule dtype_rule) {
  return {.run = [dtype_rule](Call& call) { broadcast(call, dtype_rule); }};
}

// The kernel writes complex numbers, whose real parts are then copied out.
void magnitude(Call& call) {
  broadcast(call, real);
  const at::Tensor self = call.tensor("self");
  if (self.is_complex()) call.scratch(self.numel() * self.element_size());
}

void where(Call& call) {
  const c10::ScalarType condition = call.tensor("condition").scalar_type();
  TORCH_CHECK(condition == at::kBool || condition == at::kByte,
              "where expected condition to be a boolean tensor, but got a tensor with dtype ", condition);
  const c10::ScalarType dtype = at::result_type(call.tensor("self"), call.tensor("other"));
  for (const char* name : {"self", "other"}) {
    if (call.tensor(name).is_cuda()) call.replace(name, call.tensor(name).to(dtype));
  }
  broadcast(call, same, 1);
}

void masked_fill(Call& call) {
  const at::Tensor self = call.tensor("self");
  const at::Tensor mask = call.tensor("mask");
  TORCH_CHECK(mask.scalar_type() == at::kBool, "masked_fill only supports boolean masks, but got dtype ",
              mask.scalar_type());
  call.output(at::infer_size_dimvector(self.sizes(), mask.sizes()), self.scalar_type());
}

// Training is assumed to be going well, so nothing is NaN, and `isnan(x).sum()` is zero too.
void is_nan(Call& call) {
  broadcast(call, boolean);
  call.guess(0);
}

void dropout(Call& call) {
  const at::Tensor input = call.tensor("input");
  TORCH_CHECK(input.is_floating_point(), "\"fused_dropout\" not implemented for '", input.scalar_type(), "'");
  const at::Tensor mask = at::empty_like(input, at::kBool);
  call.output_like(input);
  call.result(mask);
}

void log_sigmoid(Call& call) {
  const at::Tensor input = call.tensor("self");
  call.output_like(input);
  call.output({0}, input.scalar_type());
}

void prelu_backward(Call& call) {
  call.output_like(call.tensor("self"));
  call.output_like(call.tensor("self"));
}

Rule like_argument(const char* name) {
  return {.run = [name](Call& call) { call.output_like(call.tensor(name)); }};
}

// A tensor of ones that is too large to hold values may still be summed, as a mask.
void fill(Call& call) {
  const at::Tensor self = call.tensor("self");
  const bool is_whole = self.numel() * self.element_size() == static_cast<std::int64_t>(self.storage().nbytes());
  if (is_whole && call.argument("value").isScalar() && call.argument("value").toScalar().equal(1)) call.guess(1);
}

void fill_real(Call& call) {
  TORCH_CHECK(!c10::isIntegralType(call.tensor("self").scalar_type(), true), "\"", call.name(),
              "\" not implemented for '", call.tensor("self").scalar_type(), "'");
}

void arange(Call& call) {
  const at::Tensor out = call.tensor("out");
  const auto [start, end, step] =
      std::tuple(call.argument("start").toScalar(), call.argument("end").toScalar(), call.argument("step").toScalar());
  const std::int64_t size = out.scalar_type() == at::kLong
                                ? at::native::compute_arange_size<std::int64_t>(start, end, step)
                                : at::native::compute_arange_size<double>(start, end, step);
  call.output(out.numel() == size ? out.sizes() : c10::IntArrayRef(size), out.scalar_type());
}

void evenly_spaced(Call& call) {
  TORCH_CHECK(call.integer("steps") >= 0, "number of steps must be non-negative");
  call.output({call.integer("steps")}, call.tensor("out").scalar_type());
}

void eye(Call& call) { call.output({call.integer("n"), call.integer("m|n")}, call.tensor("out").scalar_type()); }

}  // namespace

void add_pointwise_rules(RuleTable& table) {
  table.add({"relu", "hardtanh", "hardtanh_backward", "hardswish", "hardswish_backward", "floor_divide", "nan_to_num",
             "rsub", "_prelu_kernel", "mish_backward", "conj_physical", "__lshift__", "__rshift__"},
            pointwise(same));
  table.add({"logical_not", "logical_and", "logical_or", "logical_xor"}, pointwise(boolean));
  table.add({"abs"}, {.run = magnitude});
  table.add({"isnan"}, {.run = is_nan});
  table.add({"where"}, {.run = where});
  table.add({"masked_fill_"}, {.run = masked_fill});
  table.add({"native_dropout"}, {.run = dropout});
  table.add({"log_sigmoid_forward"}, {.run = log_sigmoid});
  table.add({"_prelu_kernel_backward"}, {.run = prelu_backward});
  table.add({"native_dropout_backward", "flip"}, like_argument("self|grad_output"));
  table.add({"log_sigmoid_backward", "glu_backward"}, like_argument("self"));
  table.add({"fill_"}, {.run = fill, .overwrites = true});
  table.add({"zero_", "random_", "bernoulli_", "geometric_"}, {.run = [](Call& /*call*/) {}, .overwrites = true});
  table.add({"uniform_", "normal_", "exponential_", "cauchy_", "log_normal_"}, {.run = fill_real, .overwrites = true});
  table.add({"arange.start_out"}, {.run = arange});
  table.add({"linspace.out", "logspace.out"}, {.run = evenly_spaced});
  table.add({"eye.out", "eye.m_out"}, {.run = eye});
}

}  // namespace dryfit::device
