#include <ATen/ATen.h>

#include "device/dispatch/shapes.h"
#include "device/session.h"
#include "dryfit/rule.h"

namespace dryfit {
namespace {

using device::Invocation;
using device::ResultModel;

/// The caller's tensor for the next result, made to fit; undefined where the operation makes its own.
at::Tensor next_destination(Invocation& invocation, c10::IntArrayRef sizes, c10::OptionalIntArrayRef strides,
                            c10::ScalarType dtype) {
  const device::Operation& operation = invocation.operation;
  if (invocation.destinations_used == operation.destinations.size()) return {};
  const at::Tensor& destination =
      invocation.arguments[operation.destinations[invocation.destinations_used++]].toTensor();
  TORCH_CHECK(c10::canCast(dtype, destination.scalar_type()) || operation.rule.kind == KernelKind::reduction,
              "result type ", dtype, " can't be cast to the desired output type ", destination.scalar_type());
  if (destination.sizes() == sizes) return destination;
  TORCH_CHECK(!operation.in_place, "output with shape ", destination.sizes(), " doesn't match the broadcast shape ",
              sizes);
  device::resize_tensor(destination, sizes, strides);
  return destination;
}

at::Tensor make_output(Invocation& invocation, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                       c10::ScalarType dtype) {
  at::Tensor destination = next_destination(invocation, sizes, strides, dtype);
  return destination.defined() ? destination : device::make_tensor(sizes, strides, dtype);
}

c10::IValue make_result(Invocation& invocation, const ResultModel& model) {
  if (model.form == ResultModel::Form::value) return model.value;
  if (model.form == ResultModel::Form::tensor) return make_output(invocation, model.sizes, model.strides, model.dtype);
  c10::List<at::Tensor> list;
  for (const ResultModel& element : model.elements) list.push_back(make_result(invocation, element).toTensor());
  return list;
}

}  // namespace

const Gpu& Call::gpu() const { return device::current_device().gpu(); }
const std::string& Call::name() const { return invocation_.operation.name; }
c10::ArrayRef<c10::IValue> Call::arguments() const { return invocation_.arguments; }

std::size_t Call::position_of(std::string_view key) const {
  const c10::FunctionSchema& schema = invocation_.operation.handle.schema();
  for (std::string_view rest = key; !rest.empty();) {
    const std::string_view first = rest.substr(0, rest.find('|'));
    if (const std::optional<int> position = schema.argumentIndexWithName(first)) return *position;
    rest.remove_prefix(std::min(first.size() + 1, rest.size()));
  }
  TORCH_CHECK_INDEX(false, "The rule of ", schema, " asks for an argument '", key, "', which it does not have.");
}

const c10::IValue& Call::argument(std::string_view key) const { return invocation_.arguments[position_of(key)]; }

const c10::IValue& Call::named(std::string_view name) const {
  static const c10::IValue none;
  const std::optional<int> index = invocation_.operation.handle.schema().argumentIndexWithName(name);
  return index ? invocation_.arguments[*index] : none;
}

at::Tensor Call::tensor(std::string_view key) const {
  const c10::IValue& value = argument(key);
  return value.isNone() ? at::Tensor() : value.toTensor();
}

std::vector<at::Tensor> Call::tensors(std::string_view key) const {
  std::vector<at::Tensor> list;
  for (const c10::IValue& element : argument(key).toListRef()) {
    list.push_back(element.isNone() ? at::Tensor() : element.toTensor());
  }
  return list;
}

std::vector<std::int64_t> Call::integers(std::string_view key) const {
  return argument(key).isNone() ? std::vector<std::int64_t>() : argument(key).toIntVector();
}

bool Call::flag(std::string_view key, std::size_t element) const {
  return argument(key).toListRef().at(element).toBool();
}

void Call::replace(std::string_view key, c10::IValue value) {
  invocation_.arguments[position_of(key)] = std::move(value);
}

at::Tensor Call::contiguous(std::string_view key, c10::MemoryFormat format) {
  at::Tensor given = tensor(key);
  if (!given.defined() || given.is_contiguous(format)) return given;
  at::Tensor copy = given.contiguous(format);
  replace(key, copy);
  return copy;
}

at::Tensor Call::output(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::MemoryFormat format) {
  at::Tensor tensor = next_destination(invocation_, sizes, std::nullopt, dtype);
  if (!tensor.defined()) tensor = device::make_tensor(sizes, dtype, format);
  result(tensor);
  return tensor;
}

at::Tensor Call::output(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype) {
  at::Tensor tensor = make_output(invocation_, sizes, strides, dtype);
  result(tensor);
  return tensor;
}

at::Tensor Call::output_like(const at::Tensor& model, bool wanted) {
  if (!wanted || !model.defined()) {
    result(at::Tensor());
    return {};
  }
  if (model.is_non_overlapping_and_dense()) return output(model.sizes(), model.strides(), model.scalar_type());
  return output(model.sizes(), at::infer_dense_strides(model.sizes(), model.strides()), model.scalar_type());
}

void Call::result(c10::IValue value) { invocation_.results.push_back(std::move(value)); }

void Call::returns(std::vector<c10::IValue> values) {
  invocation_.results.assign(std::make_move_iterator(values.begin()), std::make_move_iterator(values.end()));
}

at::Tensor Call::result_tensor(std::size_t index) const { return invocation_.results.at(index).toTensor(); }

void Call::infer() {
  if (invocation_.operation.handle.schema().returns().empty()) return;
  infer([this] { return device::shapes_from_torch(invocation_); });
}

void Call::infer(const std::function<std::vector<c10::IValue>()>& shapes) {
  device::Memo& memo = device::session().interception().memo_of(invocation_, /*with_results=*/false);
  const bool follows_values = invocation_.operation.data_dependent_shape && !invocation_.operation.has_own_rule;
  if (!memo.results || follows_values) {
    const device::PlainDispatch plain;
    std::vector<ResultModel> models;
    for (const c10::IValue& result : shapes()) models.push_back(device::model_of(result));
    memo.results = std::move(models);
  }
  if (!follows_values) invocation_.memo = &memo;
  for (const ResultModel& model : *memo.results) result(make_result(invocation_, model));
}

void Call::scratch(std::int64_t bytes) {
  if (bytes > 0) invocation_.scratch.push_back(device::virtual_allocator().allocate(bytes));
}

Work& Call::work() { return invocation_.work; }
void Call::assume(std::string_view text) { device::recorder().assume(text); }
void Call::guess(double value) { invocation_.guess = value; }

void Call::typical(std::size_t result, const std::function<at::Tensor()>& values) {
  invocation_.typical.emplace_back(result, values);
}

void Call::keep_values() { invocation_.keeps_values = true; }

void Call::decomposed() {
  invocation_.decomposed = true;
  keep_values();
}

}  // namespace dryfit
