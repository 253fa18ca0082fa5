#include "bindings.h"
#include "steps/step_counter.h"
#include "steps/stopping.h"

namespace dryfit::python {
namespace {

PyObject* backward_route = nullptr;

PyObject* routed_backward(PyObject* engine, PyObject* arguments, PyObject* keywords) {
  const auto target = py::reinterpret_steal<py::object>(PyObject_GetAttrString(backward_route, "run_backward"));
  const auto bound = py::reinterpret_steal<py::object>(target ? PyMethod_New(target.ptr(), engine) : nullptr);
  return bound ? PyObject_Call(bound.ptr(), arguments, keywords) : nullptr;
}

// The engine's type cannot be patched from Python, and callers may hold its method already. So the C function behind
// the method is replaced, for good. `route.run_backward` starts as the real one.
void route_backward(const py::object& method, py::object route) {
  if (backward_route != nullptr || !Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type))
    throw Error("dryfit cannot watch this torch's autograd engine.");
  auto* const descriptor = reinterpret_cast<PyMethodDescrObject*>(method.ptr());
  static PyMethodDef real = *descriptor->d_method;
  route.attr("run_backward") = py::reinterpret_steal<py::object>(PyDescr_NewMethod(PyDescr_TYPE(descriptor), &real));
  backward_route = route.release().ptr();
  descriptor->d_method->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(routed_backward));
}

}  // namespace

void bind_steps(py::module_& module) {
  using steps::SpinWatch;
  using steps::StepCounter;
  module.def("route_backward", route_backward);
  py::class_<StepCounter>(module, "StepCounter")
      .def(py::init())
      .def("add_optimizer", &StepCounter::add_optimizer)
      .def("drop_optimizer", &StepCounter::drop_optimizer)
      .def("note_backward", &StepCounter::note_backward)
      .def("note_turn", &StepCounter::note_turn)
      .def("would_begin", &StepCounter::would_begin)
      .def("end_step", &StepCounter::end_step)
      .def("behind", &StepCounter::behind)
      .def_property_readonly("done", &StepCounter::done);
  py::class_<SpinWatch>(module, "SpinWatch")
      .def(py::init())
      .def("count_value", &SpinWatch::count_value)
      .def("look", &SpinWatch::look);
  module.def("should_stop", [](std::int64_t step, std::optional<std::int64_t> limit, bool waits_for_every_optimizer,
                               std::function<bool()> is_an_optimizer_behind, std::function<bool()> looks_further) {
    return steps::should_stop(step, {limit, waits_for_every_optimizer},
                              {std::move(is_an_optimizer_behind), std::move(looks_further)});
  });
}

}  // namespace dryfit::python
