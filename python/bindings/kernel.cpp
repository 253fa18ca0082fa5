#include "dryfit/kernel.h"

#include <c10/util/overloaded.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings.h"
#include "device/outside/extensions.h"
#include "device/session.h"
#include "dryfit/frontend.h"
#include "dryfit/rule.h"
#include "python_frontend.h"

// Its header, torch/csrc/jit/python/pybind_utils.h, takes longer to compile than all the bindings.
namespace torch::jit {
TORCH_PYTHON_API py::object toPyObject(c10::IValue ivalue);
}

namespace dryfit::python {
namespace {

using RuleResult = std::variant<std::monostate, at::Tensor, bool, std::int64_t, double, std::vector<at::Tensor>>;

/// `apply` gets the arguments. It returns the results, or None for those of the fake kernel, and the Work.
Rule python_rule(py::object apply) {
  return {.run = [held = share(std::move(apply))](Call& call) {
    const py::gil_scoped_acquire gil;
    py::list arguments;
    for (const c10::IValue& argument : call.arguments()) arguments.append(torch::jit::toPyObject(argument));
    const auto [results, work] = (*held)(arguments).cast<std::pair<std::optional<std::vector<RuleResult>>, Work>>();
    call.work() = work;
    if (!results) call.infer();
    for (const RuleResult& result : results.value_or(std::vector<RuleResult>())) {
      std::visit(
          c10::overloaded([&](std::monostate) { call.result({}); }, [&](const auto& value) { call.result(value); }),
          result);
    }
  }};
}

/// Python's `tensors_in` is slow, so it is asked only about what is no tensor, number or tuple.
void collect_virtual(const py::handle& value, const py::function& tensors_in, std::vector<at::Tensor>& found) {
  if (THPVariable_Check(value.ptr())) {
    if (is_virtual(THPVariable_Unpack(value.ptr()))) found.push_back(THPVariable_Unpack(value.ptr()));
  } else if (!value.is_none() && !PyLong_Check(value.ptr()) && !PyFloat_Check(value.ptr())) {
    const auto parts = PyTuple_CheckExact(value.ptr()) ? py::reinterpret_borrow<py::object>(value) : tensors_in(value);
    for (const py::handle each : parts) collect_virtual(each, tensors_in, found);
  }
}

py::object call_from_python(const std::string& name, const py::function& function, const py::tuple& args,
                            const py::dict& kwargs, const py::function& tensors_in) {
  std::vector<at::Tensor> arguments;
  collect_virtual(args, tensors_in, arguments);
  if (!kwargs.empty()) collect_virtual(kwargs, tensors_in, arguments);
  py::object result;
  device::call_extension(name, arguments, [&] {
    std::vector<at::Tensor> results;
    collect_virtual(result = function(*args, **kwargs), tensors_in, results);
    return results;
  });
  return result;
}

}  // namespace

void bind_kernel(py::module_& module) {
  py::enum_<KernelForm>(module, "KernelForm")
      .value("usual", KernelForm::usual)
      .value("transcendental", KernelForm::transcendental)
      .value("fused", KernelForm::fused);
  py::class_<Work>(module, "Work")
      .def(py::init([](std::optional<std::string> kind, std::optional<c10::ScalarType> dtype,
                       std::vector<std::int64_t> matrix, std::optional<double> flops,
                       std::optional<double> bytes_moved) {
             return work_of({std::move(kind), dtype, std::move(matrix), flops, bytes_moved});
           }),
           py::kw_only(), py::arg("kind") = py::none(), py::arg("dtype") = py::none(), py::arg("matrix") = py::tuple(),
           py::arg("flops") = py::none(), py::arg("bytes_moved") = py::none())
      .def_readwrite("causal", &Work::causal)
      .def_readwrite("backward", &Work::backward)
      .def_readwrite("by_cudnn", &Work::by_cudnn)
      .def_readwrite("checked", &Work::checked)
      .def_readwrite("form", &Work::form)
      .def_property_readonly("has_unknown_flops", [](const Work& work) { return work.flops == kUnknownFlops; });
  module.def("record_kernel",
             [](std::string name, Work work, std::vector<at::Tensor> reads, std::vector<at::Tensor> writes) {
               record_kernel({std::move(name), std::move(work), std::move(reads), std::move(writes)});
             });
  module.def("register_rule", [](std::string_view operation, py::object apply) {
    register_rule(operation, python_rule(std::move(apply)));
  });
  module.def("has_virtual_driver", device::has_virtual_driver);
  module.def("state_work", device::state_work);
  module.def("call_extension", call_from_python);
  module.def("connect_cards", [](std::int64_t cards) {
    const device::DeviceLock lock;
    device::session().outside().connect({"the process's cards", cards}, Communicators::Use::ring);
  });
  module.def("workspace_bytes", [](bool of_lt) { return workspace_bytes(of_lt ? Blas::cublas_lt : Blas::cublas); });
  module.def("record_host_work", record_host_work);
  module.def("host_seconds", host_seconds);
  module.def("rule_names", rule_names);
  module.def("forget_values", forget_values);
}

}  // namespace dryfit::python
