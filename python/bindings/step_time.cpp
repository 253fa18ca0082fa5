#include "dryfit/step_time.h"

#include "records.h"

namespace dryfit::python {

void bind_step_time(py::module_& module) {
  bind_record<TimeShare>(module, "TimeShare");
  auto time = bind_record<StepTime>(module, "StepTime");
  const auto by_name = [](std::vector<TimeShare> StepTime::* shares) {
    return [shares](const StepTime& self) {
      py::dict seconds;
      for (const TimeShare& part : self.*shares) seconds[part.name.c_str()] = part.seconds;
      return seconds;
    };
  };
  time.def_property_readonly("bound_seconds", by_name(&StepTime::bounds))
      .def_property_readonly("phase_seconds", by_name(&StepTime::phases));
  module.def("predict_time", predict_time, py::arg("recording"), py::arg("parameters") = TimeParameters{},
             "The time of a Recording's steady step. `parameters` replace those of the time model, by name.");
  py::enum_<Pace>(module, "Pace").value("fast", Pace::fast).value("expected", Pace::expected).value("slow", Pace::slow);
  module.def("mark_seconds", py::overload_cast<const Recording&, const TimeParameters&, Pace>(mark_seconds),
             py::arg("recording"), py::arg("parameters") = TimeParameters{},
             py::arg_v("pace", Pace::expected, "Pace.expected"),
             "When the GPU reaches each CUDA event of a Recording.");
}

}  // namespace dryfit::python
