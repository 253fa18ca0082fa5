#include "python_frontend.h"

#include <c10/util/hash.h>
#include <frameobject.h>
#include <torch/csrc/utils/device_lazy_init.h>

#include <map>
#include <unordered_map>

#include "bindings.h"
#include "dryfit/virtual_gpu.h"
#include "running_code.h"

namespace dryfit::python {
namespace {

class PythonFrontend final : public Frontend {
 public:
  void open(VirtualGpu& gpu) override {
    in_python([&] {
      torch::utils::set_requires_device_init(c10::kCUDA,
                                             true);  // A real GPU may have started. The virtual one has not.
      module_ = py::module_::import("dryfit._torch");
      front_ = module_.attr("Front")(py::cast(gpu, py::return_value_policy::reference));
      packing_ = front_.attr("packing");
    });
  }

  void close() override {
    in_python([&] {
      // torch remembers that CUDA has started. A real GPU has not.
      torch::utils::set_requires_device_init(c10::kCUDA, true);
      const py::object front = std::exchange(front_, {});
      codes_.clear();
      front.attr("close")();
      packing_ = {};
    });
  }

  const SourceLine* current_line() override {
    const py::gil_scoped_acquire gil;
    if (!front_) return nullptr;
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (frame) {
      auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      Code& code = code_of(raw);
      if (code.role == Role::boundary) break;
      if (code.role == Role::user) {
        const int line = PyFrame_GetLineNumber(raw);
        const SourceLine*& known = code.lines[line];
        if (known == nullptr) {
          known = &lines_.try_emplace({code.file, line}, code.file, line, code.function).first->second;
          note_running_code();
        }
        return known;
      }
      frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
    }
    return nullptr;
  }

  at::Tensor unwrap(const at::Tensor& wrapper) override {
    return in_python(
        [&] { return py::getattr(py::cast(wrapper), "_local_tensor", py::cast(wrapper)).cast<at::Tensor>(); });
  }

  std::function<at::Tensor(const at::Tensor&)> wrapper_like(const at::Tensor& wrapper) override {
    const Shared wrap = in_python([&] { return share(module_.attr("wrapper_like")(wrapper)); });
    if (wrap->is_none()) return {};
    return [wrap](const at::Tensor& local) { return in_python([&] { return (*wrap)(local).cast<at::Tensor>(); }); };
  }

  std::optional<std::int64_t> unpacked_elements(const at::Tensor& tensor) override {
    return ask_about_packing<std::optional<std::int64_t>>("unpacked_elements", tensor);
  }

  std::vector<at::Tensor> packed_parts(const at::Tensor& tensor) override {
    return ask_about_packing<std::vector<at::Tensor>>("packed_parts", tensor);
  }

  void value_made_up() override {
    in_python([&] {
      if (front_) front_.attr("on_made_up_value")();
    });
  }

  Callers callers() override {
    const py::gil_scoped_acquire gil;
    Callers found;
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (frame && front_) {
      auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      Code& code = code_of(raw);
      if (code.role == Role::user) found.key = c10::hash_combine(found.key, call_in(code, PyFrame_GetLasti(raw)));
      found.is_in_torch |= found.key == 0 && code.role == Role::library;
      frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
    }
    return found;
  }

  bool is_parameter(const at::Tensor& tensor) override {
    return in_python(
        [&] { return py::isinstance(py::cast(tensor), py::module_::import("torch.nn").attr("Parameter")); });
  }

  void while_blocked(const std::function<void()>& wait) override {
    std::optional<py::gil_scoped_release> released;
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
    wait();
  }

 private:
  // As dryfit._torch.role_of numbers them.
  enum class Role : std::uint8_t { user, library, boundary };

  struct Code {
    py::object object;  // Keeps its address from being reused.
    Role role = Role::user;
    std::string file;
    std::string function;
    std::unordered_map<int, const SourceLine*> lines;
    std::unordered_map<int, std::size_t> calls;
  };

  // Python 3.11 makes a call from another instruction once it has warmed up, so the place in the source stands for it.
  static std::size_t call_in(Code& code, int instruction) {
    const auto [known, is_new] = code.calls.try_emplace(instruction);
    if (!is_new) return known->second;
    int line = 0;
    int column = 0;
    int last_line = 0;
    int last_column = 0;
    PyCode_Addr2Location(reinterpret_cast<PyCodeObject*>(code.object.ptr()), instruction, &line, &column, &last_line,
                         &last_column);
    return known->second = c10::get_hash(code.file, line, column, last_line, last_column);
  }

  template <typename Answer>
  Answer ask_about_packing(const char* question, const at::Tensor& tensor) {
    return in_python([&] { return packing_ ? packing_.attr(question)(tensor).cast<Answer>() : Answer(); });
  }

  Code& code_of(PyFrameObject* frame) {
    const auto object = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    if (const auto found = codes_.find(object.ptr()); found != codes_.end()) return found->second;
    const py::error_scope keep_pending_error;
    const auto [role, file] = module_.attr("role_of")(object.attr("co_filename")).cast<std::pair<int, std::string>>();
    return codes_[object.ptr()] = {object, static_cast<Role>(role), file, object.attr("co_name").cast<std::string>()};
  }

  py::object module_;
  py::object front_;
  py::object packing_;  // Closing the front labels the parameters once more, so this outlives `front_`.
  std::unordered_map<PyObject*, Code> codes_;
  std::map<std::pair<std::string, int>, SourceLine> lines_;
};

}  // namespace

std::shared_ptr<Frontend> make_python_frontend() { return std::make_shared<PythonFrontend>(); }

}  // namespace dryfit::python
