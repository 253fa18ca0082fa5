#include <torch/csrc/Storage.h>

#include "bindings.h"
#include "dryfit/frontend.h"
#include "dryfit/run.h"
#include "fields.h"

namespace dryfit::python {
namespace {

py::list as_bytes(const std::vector<std::string>& words) {
  py::list list;
  for (const std::string& word : words) list.append(py::bytes(word));
  return list;
}

}  // namespace

void bind_scripts(py::module_& module) {
  py::enum_<ScriptEnd>(module, "ScriptEnd")
      .value("finished", ScriptEnd::finished)
      .value("stopped", ScriptEnd::stopped)
      .value("failed", ScriptEnd::failed)
      .value("interrupted", ScriptEnd::interrupted);
  py::class_<RunOptions> options(module, "RunOptions");
  DRYFIT_FIELDS(options, def_readonly, steps, waits_for_every_optimizer, as_torchrun);
  set_script_runner([](const std::vector<std::string>& command, const RunOptions& given) {
    return in_python([&] {
      const py::object outcome = py::module_::import("dryfit._script").attr("run")(as_bytes(command), given);
      const auto [end, status] = outcome.cast<std::pair<ScriptEnd, int>>();
      return ScriptOutcome{end, status};
    });
  });
  module.def("has_contents", [](const py::handle& storage) { return has_contents(THPStorage_Unpack(storage.ptr())); });
  module.def("leave_without_contents", leave_without_contents, py::arg("tensor"), py::arg("whatever_its_size") = false);
}

}  // namespace dryfit::python
