#include "device/trace/questions.h"

#include "records.h"

namespace dryfit::python {

void bind_watch(py::module_& module) {
  py::class_<LoaderPass> pass(module, "LoaderPass");
  pass.def(py::init<>());
  DRYFIT_BIND(pass, def_readwrite, begin, end, trains, batches, real_batches, batches_read, largest, largest_number,
              largest_event, growth_bytes_per_batch, growth_source);
  py::class_<watch::Activity> activity(module, "Activity");
  DRYFIT_BIND(activity, def_readonly, operations, computes);
  module.def("event_position", watch::position);
  module.def("activity_since", watch::activity_since, py::arg("event"));
  module.def("unclaimed_bytes", watch::unclaimed_bytes);
  module.def("find_growth", watch::growth, py::arg("boundaries"));
  module.def(
      "set_look_ahead",
      [](std::vector<LoaderPass> passes, std::int64_t real_steps, bool validated, bool reached_end) {
        watch::set_look_ahead({std::move(passes), real_steps, validated, reached_end});
      },
      py::arg("passes"), py::arg("real_steps"), py::arg("validated"), py::arg("reached_end"));
  module.def("set_step_size", watch::set_step_size, py::arg("samples"), py::arg("tokens"));
  module.def(
      "observe", [](std::string_view kind, std::string_view text, Index index) { watch::observe(kind, text, index); },
      py::arg("kind"), py::arg("text"), py::arg("module") = kNone);
  module.def("set_collecting_garbage", watch::set_collecting_garbage, py::arg("is_collecting"));
  module.def("set_backward_builds_graph", watch::set_backward_builds_graph, py::arg("builds"));
  module.def("note_small_views", watch::note_small_views, py::arg("view"), py::arg("bytes"));
}

}  // namespace dryfit::python
