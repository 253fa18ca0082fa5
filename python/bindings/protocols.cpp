#include "protocols.h"

#include "dryfit/units.h"

namespace dryfit::python {
namespace {

/// Defines the method `name` as that of the object which `convert` makes of `self`.
void delegate(const py::handle& type, const std::string& name, const py::object& convert) {
  type.attr(name.c_str()) = py::cpp_function(
      [name, convert](const py::object& self, const py::args& arguments) {
        return convert(self).attr(name.c_str())(*arguments);
      },
      py::name(name.c_str()), py::is_method(type));
}

py::dict properties_of(const py::handle& object) {
  py::dict values;
  for (const auto& [name, attribute] : py::dict(py::type::of(object).attr("__dict__"))) {
    if (PyObject_TypeCheck(attribute.ptr(), &PyProperty_Type) != 0) values[name] = object.attr(name);
  }
  return values;
}

/// Only what JSON can hold.
py::object plain_data(const py::handle& value) {
  if (py::hasattr(value, "to_dict")) return value.attr("to_dict")();
  if (py::isinstance<py::list>(value) || py::isinstance<py::tuple>(value)) {
    py::list list;
    for (const py::handle element : value) list.append(plain_data(element));
    return list;
  }
  return py::reinterpret_borrow<py::object>(value);
}

std::string field_text(std::string_view type, std::string_view name, const py::handle& value) {
  constexpr std::size_t kLongestList = 200;
  const bool in_bytes =
      name.find("bytes") != std::string_view::npos || type == "CategoryBytes" || type == "OperatorMemory";
  const bool in_seconds =
      name.ends_with("seconds") || type == "PhaseSeconds" || type == "Samples" || type == "OperatorTiming";
  if (in_bytes && PyLong_CheckExact(value.ptr()) != 0) return format_bytes(value.cast<std::int64_t>());
  if (py::isinstance<py::float_>(value)) {
    return in_seconds ? format_seconds(value.cast<double>()) : std::string(py::str("{:.4g}").format(value));
  }
  const std::string text = py::repr(value);
  if (py::isinstance<py::list>(value) && text.size() > kLongestList)
    return "[" + format_count(py::ssize_t_cast(py::len(value))) + " items]";
  return text.find('\n') == std::string::npos ? text
                                              : std::string(py::str("<{0.__name__}>").format(py::type::of(value)));
}

}  // namespace

void add_arithmetic(const py::handle& type) {
  const py::object as_float = py::module_::import("builtins").attr("float");
  for (const std::string name :
       {"add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge", "eq", "ne"}) {
    const py::object apply = py::module_::import("operator").attr(name.c_str());
    type.attr(("__" + name + "__").c_str()) =
        py::cpp_function([=](const py::object& self, const py::object& other) { return apply(as_float(self), other); },
                         py::is_method(type));
    if (!py::hasattr(as_float, ("__r" + name + "__").c_str())) continue;
    type.attr(("__r" + name + "__").c_str()) =
        py::cpp_function([=](const py::object& self, const py::object& other) { return apply(other, as_float(self)); },
                         py::is_method(type));
  }
  for (const char* name : {"__neg__", "__abs__", "__round__", "__int__", "__format__", "__hash__"})
    delegate(type, name, as_float);
  py::module_::import("numbers").attr("Real").attr("register")(type);
}

void add_mapping_through(const py::handle& type, const py::object& as_dict) {
  for (const char* name : {"__getitem__", "__iter__", "__len__", "__contains__", "keys", "values", "items", "get"}) {
    delegate(type, name, as_dict);
  }
  py::module_::import("collections.abc").attr("Mapping").attr("register")(type);
}

void add_record(const py::handle& type) {
  type.attr("to_dict") = py::cpp_function(
      [](const py::object& self) {
        py::dict data;
        for (const auto& [name, value] : properties_of(self)) data[name] = plain_data(value);
        return data;
      },
      py::name("to_dict"), py::is_method(type));
  if (type.attr("__dict__").contains("__repr__")) return;
  type.attr("__repr__") = py::cpp_function(
      [](const py::object& self) {
        const std::string type_name = py::str(py::type::of(self).attr("__name__"));
        std::string fields;
        for (const auto& [key, value] : properties_of(self)) {
          const std::string name = py::str(key);
          fields += (fields.empty() ? "" : ", ") + name + "=" + field_text(type_name, name, value);
        }
        return type_name + "(" + fields + ")";
      },
      py::name("__repr__"), py::is_method(type));
}

}  // namespace dryfit::python
