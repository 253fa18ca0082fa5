#include "dryfit/replay.h"

#include "dryfit/units.h"
#include "records.h"

namespace dryfit::python {

void bind_replay(py::module_& module) {
  auto result = bind_result<ReplayResult>(module, "ReplayResult");
  DRYFIT_BIND(result, def_readonly, reproduced, assumptions);
  result
      .def_property_readonly("peak_reserved_bytes",
                             [](const ReplayResult& self) { return self.runs.at(0).reserved.peak_bytes; })
      .def_property_readonly("peak_allocated_bytes",
                             [](const ReplayResult& self) { return self.runs.at(0).peak_allocated_bytes; });
  module.def(
      "replay",
      [](const std::filesystem::path& snapshot, std::optional<std::string> allocator, const std::string& memory,
         std::optional<int> device) { return replay(snapshot, {std::move(allocator), parse_memory(memory), device}); },
      py::arg("snapshot"), py::kw_only(), py::arg("allocator") = py::none(), py::arg("memory") = "unlimited",
      py::arg("device") = py::none(), WithoutGil(),
      "Replays a real GPU's allocations under chosen allocator settings.");
}

}  // namespace dryfit::python
