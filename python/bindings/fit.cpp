#include "dryfit/fit.h"

#include "cli/request.h"
#include "records.h"

namespace dryfit::python {
namespace {

/// The result for every GPU is a subclass of `list`.
py::object bind_fits(py::module_& module) {
  using namespace py::literals;
  const py::module_ builtins = py::module_::import("builtins");
  const py::object type = builtins.attr("type")(
      "Fits", py::make_tuple(builtins.attr("list")),
      py::dict("__module__"_a = module.attr("__name__"), "__doc__"_a = "A list with a Fit for each GPU."));
  add_reports<std::vector<Fit>>(type);
  module.attr("Fits") = type;
  return type;
}

}  // namespace

void bind_fit(py::module_& module) {
  bind_record<Plan>(module, "Plan", "Changes that together make a step fit.");
  bind_result<Fit>(module, "Fit", "What fits on a GPU. Its attributes are the keys of --json.");
  module.def(
      "fit",
      [](const Workload& workload, const cli::Request& request) {
        return fit(workload, request.values, request.goal());
      },
      WithoutGil());
  const py::object fits = bind_fits(module);
  module.def("fit_on_every_gpu", [fits = py::handle(fits)](const Workload& workload, const cli::Request& request,
                                                           const py::object& on_found) {
    return fits([&, show = calling<Fit>(on_found)] {
      const py::gil_scoped_release released;
      return fit_on_every_gpu(workload, request.values, request.goal(), show);
    }());
  });
}

}  // namespace dryfit::python
