#include "dryfit/pytree.h"

#include <torch/csrc/autograd/python_variable.h>

#include "bindings.h"

namespace dryfit::python {
namespace {

c10::IValue to_tree(const py::handle& node, bool comparing, int depth = 0) {
  constexpr int kDeepestTree = 200;
  if (depth > kDeepestTree) throw UsageError("The tree contains itself, or nests over 200 deep.");
  const py::object value = py::module_::import("dryfit._measuring.pytrees").attr("plain")(node, comparing);
  if (THPVariable_Check(value.ptr())) return value.cast<at::Tensor>();
  if (py::isinstance<py::float_>(value)) return value.cast<double>();
  if (py::isinstance<py::str>(value)) return value.cast<std::string>();
  if (py::isinstance<py::dict>(value)) {
    c10::impl::GenericDict dict(c10::AnyType::get(), c10::AnyType::get());
    for (const auto& [key, child] : value.cast<py::dict>()) {
      dict.insert(py::isinstance<py::int_>(key) ? c10::IValue(key.cast<std::int64_t>())
                                                : c10::IValue(std::string(py::str(key))),
                  to_tree(child, comparing, depth + 1));
    }
    return dict;
  }
  c10::impl::GenericList children(c10::AnyType::get());
  for (const py::handle child : value) children.push_back(to_tree(child, comparing, depth + 1));
  return py::isinstance<py::list>(value) ? c10::IValue(children) : c10::ivalue::Tuple::create(children.vec());
}

}  // namespace

void bind_pytree(py::module_& module) {
  module.def(
      "pytree_nbytes", [](const py::object& tree) { return pytree_nbytes(to_tree(tree, /*comparing=*/false)); },
      py::arg("tree"), "The bytes of all tensor leaves of a module, or of nested containers.");
  module.def("pytree_difference", [](const py::object& a, const py::object& b, double rtol, double atol) {
    return pytree_difference(to_tree(a, /*comparing=*/true), to_tree(b, /*comparing=*/true), rtol, atol);
  });
}

}  // namespace dryfit::python
