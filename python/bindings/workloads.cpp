#include "dryfit/error.h"
#include "dryfit/estimate.h"
#include "dryfit/registry.h"
#include "records.h"
#include "workload/library_optimizer.h"

namespace dryfit::python {
namespace {

using Pairs = std::vector<std::pair<std::string, at::Tensor>>;

std::vector<NamedTensor> named_tensors(Pairs pairs) {
  std::vector<NamedTensor> list;
  for (auto& [name, tensor] : pairs) list.push_back({std::move(name), std::move(tensor)});
  return list;
}

/// Forwards to a dryfit._models.torch_model.TorchModel.
class PythonModel final : public Model {
 public:
  explicit PythonModel(py::object model) : model_(share(std::move(model))) {}

  [[nodiscard]] std::vector<NamedTensor> parameters() const override { return named("parameters"); }
  [[nodiscard]] std::vector<NamedTensor> buffers() const override { return named("buffers"); }
  [[nodiscard]] std::vector<at::Tensor> inputs() const override { return call<std::vector<at::Tensor>>("inputs"); }
  [[nodiscard]] ModelFacts facts() const override { return call<ModelFacts>("facts"); }
  [[nodiscard]] std::vector<ModelPart> parts() const override { return call<std::vector<ModelPart>>("parts"); }
  void cast(c10::ScalarType dtype) override { call("cast", dtype); }
  void apply_technique(const std::string& name, const std::string& value) override {
    call("apply_technique", name, value);
  }
  void parallelize(const std::string& kind, std::optional<c10::ScalarType> mixed) override {
    call("parallelize", kind, mixed);
  }
  void set_training(bool training) override { call("set_training", training); }
  void put_in_eval(const std::string& part) override { call("put_in_eval", part); }
  void differentiate_inputs(bool wanted) override { call("differentiate_inputs", wanted); }
  at::Tensor loss(const std::vector<at::Tensor>& inputs) override { return call<at::Tensor>("loss", inputs); }
  void predict(const std::vector<at::Tensor>& inputs) override { call("predict", inputs); }
  void backward(const at::Tensor& loss) override { call("backward", loss); }

 private:
  template <typename Result = void, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    return in_python([&] { return model_->attr(method)(arguments...).template cast<Result>(); });
  }

  [[nodiscard]] std::vector<NamedTensor> named(const char* method) const { return named_tensors(call<Pairs>(method)); }

  Shared model_;
};

/// Forwards to a dryfit._models.optimizers.LibraryOptimizer.
class PythonOptimizer final : public LibraryOptimizer {
 public:
  PythonOptimizer(const std::string& source, const std::vector<NamedTensor>& parameters) {
    Pairs pairs;
    for (const auto& [name, tensor] : parameters) pairs.emplace_back(name, tensor);
    optimizer_ = in_python([&] {
      return share(py::module_::import("dryfit._models.optimizers").attr("LibraryOptimizer")(source, pairs));
    });
  }

  void update() override {
    in_python([&] { optimizer_->attr("update")(); });
  }
  void update(const at::Tensor& parameter) override {
    in_python([&] { optimizer_->attr("update")(parameter); });
  }
  [[nodiscard]] std::vector<at::Tensor> state_of(const at::Tensor& parameter) const override {
    return in_python([&] { return optimizer_->attr("state_of")(parameter).cast<std::vector<at::Tensor>>(); });
  }

 private:
  Shared optimizer_;
};

class PythonWorkload final : public Workload {
 public:
  PythonWorkload(std::string name, py::object build) : name_(std::move(name)), build_(share(std::move(build))) {}

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] std::unique_ptr<Model> build(const Options& options, c10::Device device) const override {
    return in_python([&] { return std::make_unique<PythonModel>((*build_)(options, device)); });
  }

 private:
  std::string name_;
  Shared build_;
};

}  // namespace

void bind_workloads(py::module_& module) {
  set_optimizer_maker([](const std::string& source, const std::vector<NamedTensor>& parameters) {
    return std::make_unique<PythonOptimizer>(source, parameters);
  });
  py::class_<ModelPart>(module, "ModelPart")
      .def(py::init([](std::string name, std::vector<std::string> types, Pairs parameters) {
        return ModelPart{std::move(name), std::move(types), named_tensors(std::move(parameters))};
      }));
  py::class_<ModelFacts> facts(module, "ModelFacts");
  facts.def(py::init<std::optional<std::int64_t>, std::optional<std::int64_t>, std::vector<std::int64_t>,
                     std::vector<std::string>>(),
            py::arg("batch") = py::none(), py::arg("seq") = py::none(), py::arg("input") = py::tuple(),
            py::arg("assumptions") = py::tuple());
  DRYFIT_BIND(facts, def_readwrite, batch, seq, input, assumptions, blocks, code, techniques);
  py::class_<Workload, py::smart_holder>(module, "Workload", "Builds a model afresh.")
      .def(py::init([](std::string name, py::object build) -> std::unique_ptr<Workload> {
             return std::make_unique<PythonWorkload>(std::move(name), std::move(build));
           }),
           py::arg("name"), py::arg("build"))
      .def_property_readonly("name", &Workload::name);
  module.def("register_workload", register_workload, py::arg("workload"));
  module.def("find_workload", find_workload, py::arg("model"), WithoutGil());
  module.def("register_model_source", [](std::string_view prefix, py::object resolve) {
    register_model_source(prefix, [held = share(std::move(resolve))](const std::string& name) {
      return in_python([&] {
        const py::object text = typed_text(name);
        return (*held)(text).cast<std::shared_ptr<const Workload>>();
      });
    });
  });
  module.def("estimate", py::overload_cast<const Workload&, const Options&>(estimate), WithoutGil());
}

}  // namespace dryfit::python
