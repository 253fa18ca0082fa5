#pragma once

#include <c10/util/flat_hash_map.h>

#include "bindings.h"
#include "device/following/script.h"

namespace dryfit::python {

/// Reads, from Python's objects, all that a call's work may depend on: its arguments, the attributes of a model's
/// layers, and the variables that the user's own layers and hooks refer to. It calls none of their code.
class StateReader {
 public:
  struct State {
    device::ModelCall call;
    std::uint64_t own = 0;      ///< Of what lies outside torch's classes. A call that changes this cannot be skipped.
    std::int64_t elements = 0;  ///< In the arguments' tensors, arrays and texts.
    std::int64_t pairs = 0;     ///< The same, each times its greatest length.
  };

  /// `questions` answers `about_class` and `variables_of`, once for each class and each piece of code.
  explicit StateReader(py::object questions) : questions_(std::move(questions)) {}

  State read(const py::handle& owner, const py::handle& arguments);

 private:
  enum class Sort : std::uint8_t { other, torch, module, torch_module, tensor, weight, function, constant };
  struct KnownClass {
    py::object type;
    Sort sort = Sort::other;
    py::tuple users_classes;
  };
  struct KnownCode {
    py::object code;
    py::object variables;
  };
  struct Context {
    int depth = 0;  ///< How many more plain objects may be looked into.
    bool is_argument = false;
    bool is_torchs = false;
    bool only_weights = false;
  };

  const KnownClass& class_of(PyObject* value);
  void visit(PyObject* value, Context context);
  void visit_items(PyObject* dict, Context context);
  void visit_sequence(PyObject* sequence, Context context);
  void visit_tensor(PyObject* value, bool is_parameter, Context context);
  void visit_function(PyObject* function);
  void visit_object(PyObject* value, const KnownClass& known, Context context);
  void add_flag(std::uint64_t flag, Context context);
  void add_number(std::int64_t number, Context context);
  void add_sizes(c10::IntArrayRef sizes);
  void add_kind(std::uint64_t value) { state_.call.key.kind = steps::mix(state_.call.key.kind, value); }

  py::object questions_;
  ska::flat_hash_map<PyTypeObject*, std::unique_ptr<KnownClass>> classes_;
  ska::flat_hash_map<PyObject*, KnownCode> codes_;
  ska::flat_hash_set<PyObject*> seen_;
  int nesting_ = 0;
  State state_;
};

}  // namespace dryfit::python
