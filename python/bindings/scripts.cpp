#include <torch/csrc/Storage.h>

#include <cstdlib>

#include "bindings.h"
#include "cli/request.h"
#include "command/command.h"
#include "core/gpu/machine_gpu.h"
#include "core/recording/recording_file.h"
#include "dryfit/frontend.h"
#include "dryfit/run.h"
#include "dryfit/version.h"
#include "measure/real_steps.h"

namespace dryfit::python {

namespace {

// Python's own exit handlers do not run when compiled code calls exit(). After Python's normal end, this does nothing.
void call_at_exit(int status, void* callback) {
  if (Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  if (PyObject_CallFunction(static_cast<PyObject*>(callback), "i", status) == nullptr) PyErr_Print();
}

}  // namespace

void bind_scripts(py::module_& module) {
  const auto package = py::module_::import("dryfit").attr("__file__").cast<std::filesystem::path>().parent_path();
  command::set_python({py::module_::import("sys").attr("executable").cast<std::filesystem::path>(), package,
                       std::string(kTorchVersion)});
  module.def(
      "run",
      [](const std::vector<std::string>& command, const cli::Request& request) {
        return run(command, request.run_options()).estimate;
      },
      WithoutGil());
  py::class_<RealSteps>(module, "RealSteps")
      .def(py::init<std::int64_t>())
      .def("end_step", &RealSteps::end_step)
      .def_property_readonly("is_done", &RealSteps::is_done)
      .def("save", [](RealSteps& self, const std::filesystem::path& path) {
        Recording{.gpu = installed_gpu(), .real_run = self.finish()}.save(path);
      });
  module.def("serialize", [](const Recording& recording) { return py::bytes(serialize(recording)); });
  module.def("deserialize", [](std::string text) {
    return std::make_shared<Recording>(SavedFile(std::move(text), "a Recording").recording());
  });
  module.def("own_folder", sandbox::own_folder);
  module.def("has_contents", [](const py::handle& storage) { return has_contents(THPStorage_Unpack(storage.ptr())); });
  module.def("leave_without_contents", leave_without_contents, py::arg("tensor"), py::arg("whatever_its_size") = false);
  module.def("at_exit_by_compiled_code",
             [](py::function callback) { on_exit(call_at_exit, callback.release().ptr()); });
  module.def("write_count", write_count, py::arg("tensor"));
}

}  // namespace dryfit::python
