#include "dryfit/gradient_case.h"

#include "dryfit/case_comparison.h"
#include "dryfit/separate.h"
#include "records.h"

namespace dryfit::python {
namespace {

std::pair<py::dict, py::dict> as_dicts(const SeparatedParameters& separated) {
  std::pair<py::dict, py::dict> dicts;
  for (const auto& [name, tensor, kind] : separated.differentiated) dicts.first[py::str(name)] = tensor;
  for (const auto& [name, tensor, kind] : separated.frozen) dicts.second[py::str(name)] = tensor;
  return dicts;
}

}  // namespace

void bind_cases(py::module_& module) {
  py::class_<GradientCase> flags(module, "GradientCase", "What a step differentiates.");
  DRYFIT_BIND(flags, def_readonly, grad_linear_weights, grad_linear_bias, grad_conv_weights, grad_conv_bias,
              grad_norm_weights, grad_norm_bias, grad_embed_weights, grad_other, grad_input, surgical_first,
              surgical_last);
  flags.def("__repr__", [](const GradientCase& self) { return to_string(self); })
      .def("__eq__", &GradientCase::operator==, py::is_operator());
  add_record(flags);
  add_mapping(flags, [](const py::object& self) {
    py::dict keywords = self.attr("to_dict")();
    // Functions written for memsave_torch take the other ten as keywords, but not this one.
    if (self.cast<GradientCase>().grad_other) keywords.attr("pop")("grad_other");
    return keywords;
  });
  module.def("parse_case", py::overload_cast<std::string_view>(parse_case));
  module.def("parse_case_list", parse_case_list);
  module.def("classify_parameters", [](const std::vector<ModelPart>& parts) {
    py::dict classes;
    for (const auto& [name, tensor, kind] : classify_parameters(parts)) classes[py::str(name)] = to_string(kind);
    return classes;
  });
  module.def("separate_grad_arguments",
             [](const std::vector<ModelPart>& parts, const GradientCase& wanted, bool strict) {
               return as_dicts(separate_grad_arguments(parts, wanted, strict));
             });
  module.def("separate_surgical",
             [](const std::vector<ModelPart>& parts, bool first) { return as_dicts(separate_surgical(parts, first)); });
  module.def("skip_case_check", skip_case_check);

  auto row = bind_record<EstimatedCase>(module, "EstimatedCase");
  DRYFIT_BIND(row, def_readonly, estimate, skipped);
  row.def_readonly("case", &EstimatedCase::gradient_case);
  auto comparison = bind_result<CaseComparison>(module, "CaseComparison");
  DRYFIT_BIND(comparison, def_readonly, model, rows);
  module.def("estimate_cases",
             py::overload_cast<const Workload&, const std::vector<std::string>&, const Options&>(estimate_cases),
             WithoutGil());
}

}  // namespace dryfit::python
