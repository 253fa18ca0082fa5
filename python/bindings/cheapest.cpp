#include "dryfit/cheapest.h"

#include "cli/request.h"
#include "records.h"

namespace dryfit::python {

void bind_cheapest(py::module_& module) {
  auto set_up =
      bind_record<SetUp>(module, "SetUp", "A way to do the work, which has been run on the virtual GPU and fits.");
  set_up.def("__str__", [](const SetUp& self) { return to_text(self); });
  bind_record<LeftOutGpu>(module, "LeftOutGpu");
  bind_result<Cheapest>(module, "Cheapest", "Set-ups by cost. Its attributes are the keys of --json.");
  module.def("find_cheapest",
             [](const Workload& workload, const cli::Request& request,
                const std::vector<std::pair<std::string, double>>& prices, const py::object& on_found) {
               CheapestOptions how = request.cheapest_options();
               for (const auto& [gpu, per_hour] : prices) how.prices.prices.push_back({gpu, per_hour});
               how.on_found = calling<SetUp>(on_found);
               const py::gil_scoped_release released;
               return find_cheapest(workload, request.values, how);
             });
}

}  // namespace dryfit::python
