#include "dryfit/recording.h"

#include "records.h"

namespace dryfit::python {

void bind_recording(py::module_& module) {
  py::enum_<Phase> phase(module, "Phase");
  for (const Phase value : {Phase::setup, Phase::forward, Phase::recompute, Phase::backward, Phase::optimizer}) {
    phase.value(std::string(to_string(value)).c_str(), value);
  }
  py::enum_<Category> category(module, "Category");
  for (std::size_t index = 0; index < kCategoryCount; ++index) {
    category.value(std::string(to_string(static_cast<Category>(index))).c_str(), static_cast<Category>(index));
  }
  py::class_<Recording, py::smart_holder> recording(module, "Recording", "Everything that happened on a GPU.");
  DRYFIT_BIND(recording, def_readonly, title, settings, dryfit_version, torch_version);
  // With def_readonly, the pybind11 of torch 2.11 would have Python free this member of a smart_holder class.
  recording.def_property_readonly("gpu", [](const Recording& self) -> const Gpu& { return self.gpu; });
  recording.def("save", &Recording::save, py::arg("path"), py::arg("force") = false)
      .def_static("load", &Recording::load, py::arg("path"))
      .def("operation_names", &Recording::operation_names, "The name of every kernel that ran, in order.");
  add_record(recording);
}

}  // namespace dryfit::python
