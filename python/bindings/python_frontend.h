#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "dryfit/frontend.h"

namespace dryfit::python {

/// Installs `dryfit._torch` with each virtual GPU, and finds source lines in Python's stack.
std::shared_ptr<Frontend> make_python_frontend();

void bind_graphs(py::module_& module);
void bind_kernel(pybind11::module_& module);

}  // namespace dryfit::python
