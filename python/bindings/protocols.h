#pragma once

#include "python.h"

// Python's protocols, for the classes of results.
namespace dryfit::python {

/// Lets a class that has `__float__` be used as that number: in arithmetic, comparisons and format strings.
void add_arithmetic(const py::handle& type);

/// Lets a class be read as the dict that `as_dict`, a function of one of its objects, returns.
void add_mapping_through(const py::handle& type, const py::object& as_dict);
template <typename AsDict>
void add_mapping(const py::handle& type, AsDict as_dict) {
  add_mapping_through(type, py::cpp_function(as_dict));
}

/// Gives a class a readable `repr` and `to_dict`, both made from its properties.
void add_record(const py::handle& type);

}  // namespace dryfit::python
