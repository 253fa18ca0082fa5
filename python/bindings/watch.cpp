#include "device/trace/questions.h"

#include "bindings.h"

namespace dryfit::python {

void bind_watch(py::module_& module) {
  module.def("event_position", watch::position);
  module.def("unclaimed_bytes", watch::unclaimed_bytes);
  module.def(
      "observe", [](std::string_view kind, std::string_view text, Index index) { watch::observe(kind, text, index); },
      py::arg("kind"), py::arg("text"), py::arg("module") = kNone);
  module.def("set_collecting_garbage", watch::set_collecting_garbage, py::arg("is_collecting"));
  module.def("set_backward_builds_graph", watch::set_backward_builds_graph, py::arg("builds"));
  module.def("note_small_views", watch::note_small_views, py::arg("view"), py::arg("bytes"));
}

}  // namespace dryfit::python
