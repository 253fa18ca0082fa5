#include "dryfit/study.h"

#include "records.h"

namespace dryfit::python {

struct WhatIfWithCase : WhatIf {};

void bind_study(py::module_& module) {
  auto samples = bind_record<Samples>(module, "Samples", "Repeated timings, in seconds. As a float, their median.");
  DRYFIT_BIND(samples, def_property_readonly, min, mean, median, deviation, outliers);
  samples.def_readonly("samples", &Samples::samples).def("__float__", &Samples::median);
  auto memory =
      bind_record<MeasuredMemory>(module, "MeasuredMemory", "Allocator bytes. As a number, the forward pass's peak.");
  memory.def("__index__", [](const MeasuredMemory& self) { return self.forward_peak_bytes; });
  add_arithmetic(samples);
  add_arithmetic(memory);
  bind_record<Saving>(module, "Saving");
  auto share = bind_record<WeightShare>(module, "WeightShare");
  DRYFIT_BIND(share, def_readonly, all, with_input, without_weights, share, uncertainty, savings);
  auto what_if =
      bind_result<WhatIf>(module, "WhatIf", "What the weight gradients cost, and what cheaper ones would buy.");
  DRYFIT_BIND(what_if, def_readonly, time, memory, stock_memory, case_cost);
  what_if.def_readonly("case", &WhatIf::gradient_case);
  // Only this subclass is a number, so that comparing or formatting a what-if without a case cannot fail.
  py::class_<WhatIfWithCase, WhatIf> with_case(module, "WhatIfWithCase", "As a number, the cost of its case.");
  with_case.def(py::init<WhatIf>()).def("__float__", [](const WhatIfWithCase& self) { return self.case_cost.value(); });
  add_arithmetic(with_case);
  auto row = bind_record<MeasuredCase>(module, "MeasuredCase");
  DRYFIT_BIND(row, def_readonly, model, seconds, memory, trainable_parameters);
  row.def_readonly("case", &MeasuredCase::gradient_case);
  for (const char* name : {"forward_peak_bytes", "after_forward_bytes", "peak_bytes", "saved_for_backward_bytes"}) {
    row.def_property_readonly(
        name, [name](const py::object& self) { return py::getattr(self.attr("memory"), name, py::none()); });
  }
  auto study = bind_result<Study>(module, "Study", "Real steps of some models, per gradient case.");
  DRYFIT_BIND(study, def_readonly, machine, settings, models, rows, what_if, assumptions);
  study.def_property_readonly("warnings", &Study::warnings)
      .def("save", &Study::save, py::arg("path"), py::arg("force") = false)
      .def_static("load", &Study::load, py::arg("path"));
}

}  // namespace dryfit::python
