#include "dryfit/operator_analysis.h"

#include "dryfit/units.h"
#include "records.h"
#include "user_calls.h"

namespace dryfit::python {
namespace {

class PythonParametrisation final : public Parametrisation {
 public:
  PythonParametrisation(Tensors theta, py::object reconstruct)
      : theta_(std::move(theta)), reconstruct_(share(std::move(reconstruct))) {}

  [[nodiscard]] Tensors theta_base() const override { return theta_; }
  [[nodiscard]] Operator reconstruct_operator(const Tensors& theta) const override {
    return in_python([&] { return call_beside<Operator>(theta.at(0), *reconstruct_, theta); });
  }

 private:
  Tensors theta_;
  Shared reconstruct_;
};

class PythonAnalysis final : public OperatorAnalysis, public py::trampoline_self_life_support {
 public:
  using OperatorAnalysis::OperatorAnalysis;

  [[nodiscard]] at::Tensor make_vector(const Operator& matrix) const override {
    const at::Tensor own = in_python([&] {
      const py::function method = py::get_override<OperatorAnalysis>(this, "make_vector");
      return method ? call_beside<at::Tensor>(at::empty({0}, matrix->options()), method, matrix) : at::Tensor();
    });
    return own.defined() ? own : OperatorAnalysis::make_vector(matrix);
  }
};

OperatorFactory operator_factory(py::object make) {
  return [held = share(std::move(make))](std::int64_t size, at::TensorOptions like) {
    return in_python([&] { return (*held)(size, like.dtype().toScalarType(), like.device()).cast<Operator>(); });
  };
}

void bind_operator_results(py::module_& module) {
  auto memory = bind_record<OperatorMemory>(module, "OperatorMemory");
  DRYFIT_BIND(memory, def_readonly, fits, assumptions);
  add_mapping(memory, [](const OperatorMemory& self) {
    const auto mebibytes = [](std::int64_t bytes) { return static_cast<double>(bytes) / static_cast<double>(kMiB); };
    return py::dict(py::arg("peak") = mebibytes(self.peak), py::arg("argument") = mebibytes(self.argument),
                    py::arg("output") = mebibytes(self.output), py::arg("temp") = mebibytes(self.temp));
  });
  auto timing = bind_record<OperatorTiming>(module, "OperatorTiming");
  timing.def("__iter__", [](const OperatorTiming& self) { return py::iter(py::make_tuple(self.mean, self.std)); })
      .def("__float__", [](const OperatorTiming& self) { return self.mean; });
  add_arithmetic(timing);
  py::class_<OperatorOptions> options(module, "OperatorOptions");
  options.def(py::init<>());
  DRYFIT_BIND(options, def_readwrite, sizes, method, dtype, solver, rtol, max_iterations, gpu, device, timing, samples);
  auto cost = bind_record<OperatorCost>(module, "OperatorCost");
  DRYFIT_BIND(cost, def_readonly, memory_bytes, seconds);
  auto row = bind_record<OperatorRow>(module, "OperatorRow");
  DRYFIT_BIND(row, def_readonly, size, gradient, not_timed);
  row.def_property_readonly("memory_bytes", [](const OperatorRow& self) { return self.value.memory_bytes; })
      .def_property_readonly("seconds", [](const OperatorRow& self) { return self.value.seconds; });
  auto report = bind_result<OperatorReport>(module, "OperatorReport");
  DRYFIT_BIND(report, def_readonly, rows, assumptions);
  // As in --json, these are of the largest size.
  for (const char* name : {"size", "memory_bytes", "seconds", "gradient"}) {
    report.def_property_readonly(
        name, [name](const OperatorReport& self) -> py::object { return py::cast(self.rows.back()).attr(name); });
  }
  report.def("save", &OperatorReport::save, py::arg("path"), py::arg("force") = false)
      .def_static("load", &OperatorReport::load, py::arg("path"));
}

}  // namespace

void bind_operator_analysis(py::module_& module) {
  bind_operator_results(module);
  py::class_<Method>(module, "Method")
      .def(py::init<std::string, SolveOptions>())
      .def(py::init([](py::function function) {
        return Method([held = share(std::move(function))](const Operator& matrix, const at::Tensor& vector) {
          return in_python([&] { return call_beside<at::Tensor>(vector, *held, matrix, vector); });
        });
      }));
  py::class_<Parametrisation, py::smart_holder>(module, "Parametrisation")
      .def(py::init([](Tensors theta, py::object reconstruct) -> std::unique_ptr<Parametrisation> {
        return std::make_unique<PythonParametrisation>(std::move(theta), std::move(reconstruct));
      }));
  module.def("parametrise", py::overload_cast<const Operator&>(parametrise));
  module.def("parametrise", [](const Operator& matrix, Tensors theta, py::object reconstruct) {
    return parametrise(matrix, std::move(theta),
                       [held = share(std::move(reconstruct))](const Operator& earlier, const Tensors& given) {
                         return in_python([&] { return call_beside<Operator>(given.at(0), *held, earlier, given); });
                       });
  });
  const auto both = [](const auto& figures) { return std::pair(figures.value, figures.value_and_grad); };
  py::class_<ParametrisedGrad>(module, "ParametrisedGrad")
      .def(
          "value_and_grad",
          [](const ParametrisedGrad& self, const Tensors& theta) { return self.value_and_grad(theta); }, WithoutGil())
      .def_property_readonly("memory", [both](const ParametrisedGrad& self) { return both(self.memory); });
  py::class_<OperatorAnalysis, PythonAnalysis, py::smart_holder>(module, "OperatorAnalysis")
      .def(py::init<std::string>(), py::arg("gpu") = kDefaultGpu)
      .def(
          "make_vector",
          [](const OperatorAnalysis& self, const Operator& matrix) {
            return self.OperatorAnalysis::make_vector(matrix);
          },
          py::arg("operator").none(false))
      .def("_memory", &OperatorAnalysis::analyze_memory, WithoutGil())
      .def("_timing", &OperatorAnalysis::analyze_timing, WithoutGil())
      .def(
          "_grad_memory",
          [both](const OperatorAnalysis& self, const Parametrisation& given, const Method& method) {
            return both(self.analyze_grad_memory(given, method));
          },
          WithoutGil())
      .def(
          "_grad_timing",
          [both](const OperatorAnalysis& self, const Parametrisation& given, const Method& method,
                 std::int64_t n_samples,
                 std::int64_t ignore_n) { return both(self.analyze_grad_timing(given, method, n_samples, ignore_n)); },
          WithoutGil())
      .def("_parametrised_grad", &OperatorAnalysis::make_memory_parametrised_grad, WithoutGil());
  module.def("custom_timeit", custom_timeit, py::arg("function").none(false), py::arg("number") = 100,
             py::arg("ignore_n") = 0, py::arg("clock") = py::none(),
             "The mean and deviation, in seconds, of all calls but the first `ignore_n`.");
  module.def("operator_kinds", operator_kinds);
  module.def("register_operator", [](const std::string& kind, py::object make) {
    register_operator(kind, operator_factory(std::move(make)));
  });
  module.def("set_operator_source", [](py::object load) {
    set_operator_source([held = share(std::move(load))](const std::string& spec) {
      return in_python([&] { return operator_factory((*held)(typed_text(spec))); });
    });
  });
  module.def("analyze_operator", [](const std::string& name, py::object make, const OperatorOptions& options) {
    const OperatorFactory factory = make.is_none() ? OperatorFactory() : operator_factory(std::move(make));
    const py::gil_scoped_release released;
    return factory ? analyze_operator(name, factory, options) : analyze_operator(name, options);
  });
}

}  // namespace dryfit::python
