#include "dryfit/study.h"

#include "bindings.h"
#include "fields.h"
#include "protocols.h"

namespace dryfit::python {

struct WhatIfWithCase : WhatIf {};

void bind_study(py::module_& module) {
  py::class_<Samples> samples(module, "Samples", "Repeated timings, in seconds. As a float, their median.");
  DRYFIT_FIELDS(samples, def_property_readonly, min, mean, median, deviation, outliers);
  samples.def_readonly("samples", &Samples::samples).def("__float__", &Samples::median);
  py::class_<MeasuredMemory> memory(module, "MeasuredMemory", "Allocator bytes. As a number, the forward pass's peak.");
  DRYFIT_FIELDS(memory, def_readonly, forward_peak_bytes, after_forward_bytes, peak_bytes, saved_for_backward_bytes);
  memory.def("__index__", [](const MeasuredMemory& self) { return self.forward_peak_bytes; });
  add_arithmetic(samples);
  add_arithmetic(memory);
  py::class_<Saving> saving(module, "Saving");
  DRYFIT_FIELDS(saving, def_readonly, factor, cost, speedup);
  py::class_<WeightShare> share(module, "WeightShare");
  DRYFIT_FIELDS(share, def_readonly, all, with_input, without_weights, share, uncertainty, savings);
  py::class_<WhatIf> what_if(module, "WhatIf", "What the weight gradients cost, and what cheaper ones would buy.");
  DRYFIT_FIELDS(what_if, def_readonly, model, weights, rounds, time, memory, stock_memory, skipped, tied, case_cost);
  what_if.def_readonly("case", &WhatIf::gradient_case);
  add_reports(what_if);
  // Only this subclass is a number, so that comparing or formatting a what-if without a case cannot fail.
  py::class_<WhatIfWithCase, WhatIf> with_case(module, "WhatIfWithCase", "As a number, the cost of its case.");
  with_case.def(py::init<WhatIf>()).def("__float__", [](const WhatIfWithCase& self) { return self.case_cost.value(); });
  add_arithmetic(with_case);
  py::class_<MeasuredCase> row(module, "MeasuredCase");
  DRYFIT_FIELDS(row, def_readonly, model, seconds, memory, trainable_parameters, unused, skipped, failed, resumed);
  row.def_readonly("case", &MeasuredCase::gradient_case);
  for (const char* name : {"forward_peak_bytes", "after_forward_bytes", "peak_bytes", "saved_for_backward_bytes"}) {
    row.def_property_readonly(
        name, [name](const py::object& self) { return py::getattr(self.attr("memory"), name, py::none()); });
  }
  py::class_<Study> study(module, "Study", "Real steps of some models, per gradient case.");
  DRYFIT_FIELDS(study, def_readonly, machine, settings, models, rows, what_if, assumptions);
  study.def_property_readonly("warnings", &Study::warnings)
      .def("save", &Study::save, py::arg("path"), py::arg("force") = false)
      .def_static("load", &Study::load, py::arg("path"));
  add_reports(study);
}

}  // namespace dryfit::python
