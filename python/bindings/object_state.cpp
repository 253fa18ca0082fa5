#include "object_state.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/python_variable.h>

#include <bit>

#include "dryfit/frontend.h"

namespace dryfit::python {
namespace {

constexpr Py_ssize_t kMostItems = 4096;

std::uint64_t address_of(const void* object) { return reinterpret_cast<std::uintptr_t>(object); }

bool has_items(PyObject* dict) { return dict != nullptr && PyDict_Check(dict) && PyDict_GET_SIZE(dict) > 0; }

bool names_backward_hooks(PyObject* key) {
  static PyObject* const hooks = PyUnicode_InternFromString("_backward_hooks");
  static PyObject* const pre_hooks = PyUnicode_InternFromString("_backward_pre_hooks");
  return key == hooks || key == pre_hooks;
}

}  // namespace

StateReader::State StateReader::read(const py::handle& owner, const py::handle& arguments) {
  const std::size_t numbers = state_.call.key.numbers.capacity();
  state_ = {};
  state_.call.key.numbers.reserve(numbers);
  seen_.clear();
  visit(arguments.ptr(), {.depth = 4, .is_argument = true});
  visit(owner.ptr(), {.depth = 1});
  return std::move(state_);
}

const StateReader::KnownClass& StateReader::class_of(PyObject* value) {
  if (const auto found = classes_.find(Py_TYPE(value)); found != classes_.end()) return *found->second;
  const py::type type = py::type::of(py::handle(value));
  const auto [sort, users] = questions_.attr("about_class")(type).cast<std::pair<int, py::tuple>>();
  return *(classes_[Py_TYPE(value)] = std::make_unique<KnownClass>(type, static_cast<Sort>(sort), users));
}

void StateReader::add_flag(std::uint64_t flag, Context context) {
  if (context.only_weights) return;
  add_kind(flag);
  if (!context.is_torchs) state_.own = steps::mix(state_.own, flag);
}

void StateReader::add_number(std::int64_t number, Context context) {
  if (context.only_weights) return;
  state_.call.key.numbers.push_back(number);
  if (!context.is_torchs) state_.own = steps::mix(state_.own, number);
}

void StateReader::add_sizes(c10::IntArrayRef sizes) {
  steps::Sizes& all = state_.call.key.sizes;
  all.insert(all.end(), sizes.begin(), sizes.end());
  add_kind(sizes.size());
  state_.own = std::accumulate(sizes.begin(), sizes.end(), state_.own, steps::mix);
  const std::int64_t elements = c10::multiply_integers(sizes);
  state_.elements += elements;
  state_.pairs += elements * (sizes.size() > 1 ? std::ranges::max(sizes.slice(1)) : 1);
}

void StateReader::visit(PyObject* value, Context context) {
  constexpr int kDeepest = 200;
  if (value == Py_None) return add_kind(1);
  if (PyBool_Check(value)) return add_flag(address_of(value), context);
  if (PyDict_Check(value) && PyDict_GET_SIZE(value) == 0) return;
  if (PyLong_Check(value)) return add_number(static_cast<std::int64_t>(PyLong_AsUnsignedLongLongMask(value)), context);
  if (PyUnicode_CheckExact(value)) return add_flag(PyObject_Hash(value), context);
  if (PyFloat_CheckExact(value)) return add_number(std::bit_cast<std::int64_t>(PyFloat_AS_DOUBLE(value)), context);
  if (PyAnySet_CheckExact(value)) return add_number(PySet_GET_SIZE(value), context);
  if (nesting_ > kDeepest) return;
  ++nesting_;
  const auto leave = c10::make_scope_exit([&] { --nesting_; });
  if (PyDict_Check(value)) {
    if (seen_.insert(value).second) visit_items(value, context);
  } else if (PyList_Check(value) || PyTuple_Check(value)) {
    if (PyTuple_Check(value) || seen_.insert(value).second) visit_sequence(value, context);
  } else if (const KnownClass& known = class_of(value); known.sort == Sort::tensor || known.sort == Sort::weight) {
    visit_tensor(value, known.sort == Sort::weight, context);
  } else if (known.sort == Sort::function) {
    if (!context.only_weights) visit_function(PyMethod_Check(value) ? PyMethod_GET_FUNCTION(value) : value);
    if (PyMethod_Check(value) && !context.only_weights) visit(PyMethod_GET_SELF(value), context);
  } else if (known.sort == Sort::constant) {
    add_kind(address_of(value));
  } else {
    visit_object(value, known, context);
  }
}

void StateReader::visit_items(PyObject* dict, Context context) {
  if (PyDict_GET_SIZE(dict) > kMostItems) return add_number(PyDict_GET_SIZE(dict), context);
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value) != 0;) {
    if (names_backward_hooks(key) && has_items(value)) state_.call.has_backward_hooks = true;
    visit(value, context);
  }
}

// An argument's list of numbers or texts is data, and has a size. An attribute's list may be a log that grows.
void StateReader::visit_sequence(PyObject* sequence, Context context) {
  constexpr Py_ssize_t kShort = 8;
  const std::span<PyObject*> items(PySequence_Fast_ITEMS(sequence), PySequence_Fast_GET_SIZE(sequence));
  if (!context.is_argument) {
    add_number(std::ssize(items), context);
    for (PyObject* item : items.first(std::min<std::size_t>(items.size(), kShort))) visit(item, context);
  } else if (!items.empty() && std::ranges::all_of(items, [](PyObject* item) { return PyUnicode_Check(item); })) {
    const auto length = [](PyObject* text) { return PyUnicode_GET_LENGTH(text); };
    add_sizes({std::ssize(items), length(std::ranges::max(items, {}, length))});
  } else if (std::ssize(items) > kShort && (PyLong_Check(items[0]) || PyFloat_Check(items[0]))) {
    add_sizes({std::ssize(items)});
    std::uint64_t sum = 0;
    for (PyObject* item : items) sum += PyLong_Check(item) ? PyLong_AsUnsignedLongLongMask(item) : 0;
    add_number(static_cast<std::int64_t>(sum), context);
  } else {
    add_flag(items.size(), context);
    for (PyObject* item : items) visit(item, context);
  }
}

void StateReader::visit_tensor(PyObject* value, bool is_parameter, Context context) {
  const at::Tensor& tensor = THPVariable_Unpack(value);
  c10::TensorImpl& own = *tensor.unsafeGetTensorImpl();
  const bool trains = own.requires_grad();
  add_kind((own.key_set().raw_repr() * 2) + (trains ? 1 : 0));
  add_kind(static_cast<std::uint64_t>(tensor.scalar_type()));
  const bool has_sizes = !tensor.is_nested() && !own.has_symbolic_sizes_strides();
  if (context.is_argument && !is_parameter) {
    state_.call.inputs.push_back(tensor);
    if (has_sizes) add_sizes(tensor.sizes());
    if (has_sizes && tensor.layout() == c10::kStrided) add_kind(tensor.is_contiguous() ? 1 : 0);
    // The sizes of a sparse or a nested tensor do not tell how much it holds.
    if (!has_sizes || tensor.layout() != c10::kStrided)
      add_number(tensor.is_nested() ? tensor.numel() : tensor._nnz(), context);
    return;
  }
  if (has_sizes) add_kind(std::accumulate(tensor.sizes().begin(), tensor.sizes().end(), std::uint64_t{1}, steps::mix));
  if (!trains && !context.is_torchs && has_sizes && tensor.numel() == 1 && !tensor.is_inference()) {
    state_.own = steps::mix(state_.own, tensor._version());  // It may count the calls.
  }
  if (!trains || !tensor.is_leaf()) return;
  state_.call.weights.push_back(tensor);
  add_kind(own.grad().defined() ? 1 : 0);
  const auto* variable = reinterpret_cast<THPVariable*>(value);
  state_.call.has_backward_hooks |=
      has_items(variable->backward_hooks) || has_items(variable->post_accumulate_grad_hooks);
}

void StateReader::visit_function(PyObject* function) {
  if (!PyFunction_Check(function) || !seen_.insert(function).second) return;
  PyObject* const code = PyFunction_GET_CODE(function);
  add_kind(address_of(code));
  if (codes_.count(code) == 0) {
    KnownCode known{py::reinterpret_borrow<py::object>(code), questions_.attr("variables_of")(py::handle(code))};
    codes_[code] = std::move(known);
  }
  const py::object variables = codes_[code].variables;
  if (variables.is_none()) return;
  for (const py::handle name : variables) {
    if (PyObject* value = PyDict_GetItem(PyFunction_GET_GLOBALS(function), name.ptr())) visit(value, {.depth = 1});
  }
  if (PyFunction_GET_CLOSURE(function) == nullptr) return;
  for (const py::handle cell : py::handle(PyFunction_GET_CLOSURE(function))) {
    if (PyCell_GET(cell.ptr()) != nullptr) visit(PyCell_GET(cell.ptr()), {.depth = 1});
  }
}

void StateReader::visit_object(PyObject* value, const KnownClass& known, Context context) {
  const bool is_module = known.sort == Sort::module || known.sort == Sort::torch_module;
  add_kind(address_of(Py_TYPE(value)));
  if (Py_buffer array; !is_module && PyObject_CheckBuffer(value) != 0) {
    if (PyObject_GetBuffer(value, &array, PyBUF_STRIDES) != 0) return PyErr_Clear();
    if (context.is_argument && array.ndim > 0) add_sizes({array.shape, static_cast<std::size_t>(array.ndim)});
    if (array.len <= 8)
      add_number(static_cast<std::int64_t>(std::hash<std::string_view>()(
                     {static_cast<char*>(array.buf), static_cast<std::size_t>(array.len)})),
                 context);
    return PyBuffer_Release(&array);
  }
  if ((is_module ? context.only_weights : context.depth == 0) || !seen_.insert(value).second) return;
  if (Py_TYPE(value)->tp_as_sequence != nullptr && Py_TYPE(value)->tp_dictoffset == 0 &&
      Py_TYPE(value)->tp_as_sequence->sq_length != nullptr) {
    add_number(PyObject_Size(value), context);
    return PyErr_Clear();
  }
  const auto attributes = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(value, nullptr));
  if (!attributes) return PyErr_Clear();
  const bool is_torchs = known.sort == Sort::torch || known.sort == Sort::torch_module;
  // The objects behind torch's wrappers count passes and note their stage, which changes no call's work.
  visit_items(attributes.ptr(), is_module ? Context{.depth = 1, .is_torchs = is_torchs}
                                          : Context{context.depth - 1, context.is_argument, is_torchs,
                                                    context.only_weights || (is_torchs && !context.is_argument)});
  for (const py::handle type : known.users_classes) {
    if (seen_.insert(type.ptr()).second)
      visit_items(reinterpret_cast<PyTypeObject*>(type.ptr())->tp_dict, {.depth = 1});
  }
}

}  // namespace dryfit::python
