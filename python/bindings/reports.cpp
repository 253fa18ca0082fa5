#include "dryfit/report.h"
#include "dryfit/units.h"
#include "records.h"

namespace dryfit::python {

void bind_reports(py::module_& module) {
  bind_record<MemoryChange>(module, "MemoryChange");
  bind_record<SettingChange>(module, "SettingChange");
  bind_result<Comparison>(module, "Comparison", "What changed between two estimates.");
  module.def("compare",
             [](const Estimate& before, const Estimate& after, const std::optional<std::string>& max_growth) {
               return compare(before, after, max_growth ? std::optional(parse_growth(*max_growth)) : std::nullopt);
             });
  module.def("check_fits", [](const Estimate& estimate, const std::string& max_peak, std::optional<Estimate> baseline,
                              const std::string& max_growth) {
    return check_fits(estimate, {parse_memory(max_peak), std::move(baseline), parse_growth(max_growth)});
  });
  module.def("load", load, py::arg("path"), WithoutGil(),
             "Reads whatever was saved. A Recording comes back as its Estimate.");
  module.def("set_plotly_js", set_plotly_js);
}

}  // namespace dryfit::python
