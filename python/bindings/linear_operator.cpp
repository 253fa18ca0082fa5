#include "dryfit/linear_operator.h"

#include <pybind11/complex.h>

#include "bindings.h"
#include "user_calls.h"

namespace dryfit::python {
namespace {

class PythonOperator final : public LinearOperator, public py::trampoline_self_life_support {
 public:
  using LinearOperator::LinearOperator;

  [[nodiscard]] at::Tensor apply(const Tensors& parameters, const at::Tensor& vector) const override {
    at::Tensor result = call_own("apply", parameters, vector);
    if (!result.defined()) throw UsageError("A subclass of LinearOperator must define apply(parameters, vector).");
    return result;
  }

  [[nodiscard]] at::Tensor apply_transposed(const Tensors& parameters, const at::Tensor& vector) const override {
    const at::Tensor result = call_own("apply_transposed", parameters, vector);
    return result.defined() ? result : LinearOperator::apply_transposed(parameters, vector);
  }

  [[nodiscard]] Solver factorize(const Tensors& parameters) const override {
    return in_python([&]() -> Solver {
      const py::object solver = own("factorize") ? own("factorize")(parameters) : py::none();
      if (solver.is_none()) return {};
      return [held = share(solver)](const at::Tensor& b, bool transposed) {
        return in_python([&] { return call_beside<at::Tensor>(b, *held, b, transposed); });
      };
    });
  }

 private:
  [[nodiscard]] py::function own(const char* name) const { return py::get_override<LinearOperator>(this, name); }

  at::Tensor call_own(const char* name, const Tensors& parameters, const at::Tensor& vector) const {
    return in_python([&] {
      const py::function method = own(name);
      return method ? call_beside<at::Tensor>(vector, method, parameters, vector) : at::Tensor();
    });
  }
};

}  // namespace

void bind_linear_operators(py::module_& module) {
  py::enum_<Structure>(module, "Structure")
      .value("general", Structure::general)
      .value("positive_definite", Structure::positive_definite)
      .value("lower_triangular", Structure::lower_triangular)
      .value("upper_triangular", Structure::upper_triangular);
  const SolveOptions usual;
  py::class_<SolveOptions>(module, "SolveOptions")
      .def(py::init<std::string, std::optional<double>, std::int64_t, std::int64_t>(), py::arg("solver") = usual.solver,
           py::arg("rtol") = usual.rtol, py::arg("max_iterations") = usual.max_iterations,
           py::arg("restart") = usual.restart);
  const auto like_of = [](const std::optional<at::Tensor>& like) {
    return like ? like->options() : at::TensorOptions();
  };
  const auto other = py::arg("other").none(false);
  py::class_<LinearOperator, PythonOperator, py::smart_holder>(
      module, "LinearOperator", "A real or complex matrix. A subclass defines apply(parameters, vector).")
      .def(py::init([like_of](std::int64_t rows, std::int64_t columns, Tensors parameters, Structure structure,
                              const std::optional<at::Tensor>& like) {
             return new PythonOperator(rows, columns, std::move(parameters), structure, like_of(like));
           }),
           py::arg("rows"), py::arg("columns"), py::arg("parameters") = py::tuple(),
           py::arg("structure") = Structure::general, py::arg("like") = py::none())
      .def("mv", &LinearOperator::mv, py::arg("vector"), WithoutGil())
      .def(
          "inv",
          [](const Operator& matrix, const at::Tensor& b, const py::kwargs& keywords) {
            const auto options = py::type::of<SolveOptions>()(**keywords).cast<SolveOptions>();
            const py::gil_scoped_release released;
            return operators::solve(matrix, b, options);
          },
          py::arg("b"), "The x with A x = b. The keywords are solver, rtol, max_iterations and restart.")
      .def("as_matrix", &LinearOperator::as_matrix, WithoutGil())
      .def_property_readonly("rows", &LinearOperator::rows)
      .def_property_readonly("columns", &LinearOperator::columns)
      .def_property_readonly("parameters", &LinearOperator::parameters)
      .def_property_readonly("structure", &LinearOperator::structure)
      .def_property_readonly("dtype",
                             [](const LinearOperator& matrix) { return matrix.options().dtype().toScalarType(); })
      .def_property_readonly("device", [](const LinearOperator& matrix) { return matrix.options().device(); })
      .def_property_readonly("T", operators::transpose)
      .def_property_readonly("H", operators::adjoint)
      .def("__add__", operators::sum, other, py::is_operator())
      .def(
          "__sub__", [](const Operator& left, const Operator& right) { return left - right; }, other, py::is_operator())
      .def("__matmul__", operators::product, other, py::is_operator())
      .def("__matmul__", &LinearOperator::mv, py::is_operator(), WithoutGil())
      .def("__neg__", [](const Operator& matrix) { return -1.0 * matrix; })
      .def("__mul__", py::overload_cast<const Operator&, const at::Tensor&>(operators::scale), py::is_operator())
      .def("__mul__", py::overload_cast<const Operator&, double>(operators::scale), py::is_operator())
      .def("__mul__", py::overload_cast<const Operator&, std::complex<double>>(operators::scale), py::is_operator());
  module.attr("LinearOperator").attr("__rmul__") = module.attr("LinearOperator").attr("__dict__")["__mul__"];
  module.def("dense", operators::dense, py::arg("matrix"), py::arg("structure") = Structure::general);
  module.def("sparse", py::overload_cast<const at::Tensor&, Structure>(operators::sparse), py::arg("matrix"),
             py::arg("structure") = Structure::general);
  module.def(
      "sparse",
      py::overload_cast<const at::Tensor&, const at::Tensor&, std::int64_t, std::int64_t, Structure>(operators::sparse),
      py::arg("indices"), py::arg("values"), py::arg("rows"), py::arg("columns"),
      py::arg("structure") = Structure::general);
  module.def("diagonal", operators::diagonal, py::arg("diagonal"));
  module.def("tridiagonal", operators::tridiagonal, py::arg("diagonal"), py::arg("lower"), py::arg("upper"));
  module.def("block_diagonal", operators::block_diagonal, py::arg("blocks"));
  module.def("low_rank", operators::low_rank, py::arg("left"), py::arg("right"), py::arg("diagonal") = py::none());
  module.def(
      "function",
      [like_of](py::function apply, std::int64_t rows, std::int64_t columns, Tensors parameters, Structure structure,
                const std::optional<at::Tensor>& like) {
        const auto call = [held = share(std::move(apply))](const Tensors& given, const at::Tensor& vector) {
          return in_python([&] { return call_beside<at::Tensor>(vector, *held, given, vector); });
        };
        return operators::function(call, rows, columns, std::move(parameters), structure, like_of(like));
      },
      py::arg("apply"), py::arg("rows"), py::arg("columns"), py::arg("parameters") = py::tuple(),
      py::arg("structure") = Structure::general, py::arg("like") = py::none());
  module.def("with_parameters", operators::with_parameters, py::arg("operator").none(false), py::arg("parameters"));
  module.def("positive_definite", operators::positive_definite, py::arg("operator").none(false));
}

}  // namespace dryfit::python
