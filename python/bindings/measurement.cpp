#include "dryfit/measurement.h"

#include "records.h"

namespace dryfit::python {
namespace {

template <typename Kind>
py::class_<Kind, Measurement> bind_measurement_kind(py::module_& module, const char* name) {
  return py::class_<Kind, Measurement>(module, name)
      .def(py::init<std::shared_ptr<const Workload>, c10::Device, Options>());
}

}  // namespace

void bind_measurement(py::module_& module) {
  module.def(
      "measure",
      py::overload_cast<const std::vector<std::shared_ptr<const Workload>>&, const Options&, const MeasureOptions&>(
          measure),
      WithoutGil());
  module.def("estimate_speedup", estimate_speedup, WithoutGil());
  module.def("estimate_mem_savings", estimate_mem_savings, WithoutGil());
  using Words = std::vector<std::string>;
  module.def("case_is_pointless", py::overload_cast<const std::vector<ModelPart>&, const Words&>(case_is_pointless));
  module.def("case_is_pointless", py::overload_cast<const Workload&, const Words&>(case_is_pointless), WithoutGil());
  module.def("maybe_synchronize", maybe_synchronize, WithoutGil());
  py::class_<Measurement>(module, "Measurement")
      .def(py::init<std::shared_ptr<const Workload>, c10::Device, Options>())
      .def("set_up", &Measurement::set_up, WithoutGil())
      .def("unused_parameters", &Measurement::unused_parameters)
      .def("parameters", [](const Measurement& self) {
        py::dict parameters;
        for (const auto& [name, tensor] : self.model().parameters()) parameters[py::str(name)] = tensor;
        return parameters;
      });
  bind_measurement_kind<RuntimeMeasurement>(module, "RuntimeMeasurement")
      .def("forward_backward", &RuntimeMeasurement::forward_backward, WithoutGil());
  bind_measurement_kind<MemoryMeasurement>(module, "MemoryMeasurement")
      .def("after_forward", &MemoryMeasurement::after_forward, WithoutGil());
  set_interrupt_check([] {
    in_python([] {
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    });
  });
}

}  // namespace dryfit::python
