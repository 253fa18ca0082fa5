#include "dryfit/cheapest.h"

#include "records.h"

namespace dryfit::python {

void bind_cheapest(py::module_& module) {
  py::class_<PriceList>(module, "PriceList").def(py::init([](const std::vector<std::pair<std::string, double>>& pairs) {
    PriceList list;
    for (const auto& [gpu, per_hour] : pairs) list.prices.push_back({gpu, per_hour});
    return list;
  }));
  module.def("load_prices", load_prices);
  auto set_up =
      bind_record<SetUp>(module, "SetUp", "A way to do the work, which has been run on the virtual GPU and fits.");
  set_up.def("__str__", [](const SetUp& self) { return to_text(self); });
  bind_record<LeftOutGpu>(module, "LeftOutGpu");
  bind_result<Cheapest>(module, "Cheapest", "Set-ups by cost. Its attributes are the keys of --json.");
  py::class_<CheapestOptions> search(module, "CheapestOptions");
  search.def(py::init<>());
  DRYFIT_BIND(search, def_readwrite, prices, tokens, samples, max_gpus, keeps_gpu, keeps_world_size, keeps_batch);
  module.def("find_cheapest",
             [](const Workload& workload, const Options& options, CheapestOptions how, const py::object& on_found) {
               how.on_found = calling<SetUp>(on_found);
               const py::gil_scoped_release released;
               return find_cheapest(workload, options, how);
             });
}

}  // namespace dryfit::python
