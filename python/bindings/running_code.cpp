#include "running_code.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <frameobject.h>

#include <set>
#include <thread>

#include "steps/repeats.h"

namespace dryfit::python {
namespace {

struct Watch {
  std::int64_t next_step = 0;
  std::int64_t times = 0;
};

struct SeenCode {
  py::object object;  // Keeps its address from being reused.
  bool counts = false;
  std::optional<bool> is_traced;  // Asked for when it first runs under the watcher.
  std::vector<bool> has_run;      // By offset.
  ska::flat_hash_map<int, Watch> watches;
  std::optional<bool> returns_only_floats;
};

struct Interpreter {
  ska::flat_hash_map<PyObject*, std::unique_ptr<SeenCode>> codes;
  ska::flat_hash_set<std::uint64_t> places;
  py::object is_model_code;  // Some frames have no built-ins, so nothing can be imported under them.
  py::object watcher;
  ska::flat_hash_set<const SeenCode*> only;  // Empty for all.
  std::int64_t step = 0;
  getiterfunc iterate_range = nullptr;
  std::function<void(std::shared_ptr<steps::Loop>)> on_loop;
  std::thread::id thread;
};

Interpreter& interpreter() {
  static auto* const state = new Interpreter();  // It holds Python's objects, which must not be freed after Python.
  return *state;
}

SeenCode& seen_code(const py::handle& code) {
  if (const auto found = interpreter().codes.find(code.ptr()); found != interpreter().codes.end())
    return *found->second;
  const py::error_scope keep_pending_error;
  auto seen = std::make_unique<SeenCode>(py::reinterpret_borrow<py::object>(code));
  seen->counts = interpreter().is_model_code(code.attr("co_filename")).cast<bool>();
  if (seen->counts) seen->has_run.resize(py::len(code.attr("co_code")));
  return *interpreter().codes.emplace(code.ptr(), std::move(seen)).first->second;
}

SeenCode& code_in(PyFrameObject* frame) {
  return seen_code(py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame))));
}

template <typename Visit>
void for_each_frame(const Visit& visit) {
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* const raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    if (SeenCode& code = code_in(raw); code.counts && PyFrame_GetLasti(raw) >= 0) visit(code, raw);
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
}

// An instruction's offset can change as Python specialises it, and its line cannot.
std::uint64_t with_line(std::uint64_t hash, const SeenCode& code, PyFrameObject* frame) {
  return steps::mix(steps::mix(hash, reinterpret_cast<std::uintptr_t>(&code)), PyFrame_GetLineNumber(frame));
}

void trace_instructions(SeenCode& code, PyFrameObject* raw) {
  const py::handle frame(reinterpret_cast<PyObject*>(raw));
  const bool is_wanted = interpreter().only.empty() || interpreter().only.count(&code) > 0;
  if (is_wanted && !code.is_traced) {
    const py::object offsets = interpreter().watcher.attr("offsets_in")(frame);
    code.is_traced = !offsets.is_none();
    for (const py::handle offset : *code.is_traced ? offsets : py::list()) code.watches[offset.cast<int>()] = {};
  }
  const bool traces = is_wanted && code.is_traced == true;
  if (traces || PyFrame_GetLasti(raw) > 0) frame.attr("f_trace_opcodes") = traces;
}

// A counter shows in a few steps in a row. After those, only one that moves slowly is left to find.
void observe(SeenCode& code, PyFrameObject* frame) {
  constexpr std::int64_t kStepsInARow = 4;
  constexpr std::int64_t kLongestGap = 256;
  const int offset = PyFrame_GetLasti(frame);
  code.has_run.at(offset) = true;
  const auto found = code.watches.find(offset);
  if (found == code.watches.end() || interpreter().step < found->second.next_step) return;
  Watch& watch = found->second;
  const std::int64_t later = std::max<std::int64_t>(++watch.times - kStepsInARow, 0);
  watch.next_step = interpreter().step + std::min(1 + later, kLongestGap);
  interpreter().watcher.attr("observe")(py::handle(reinterpret_cast<PyObject*>(frame)), offset);
}

int trace(PyObject* /*unused*/, PyFrameObject* frame, int what, PyObject* result) {
  if (what == PyTrace_LINE || what == PyTrace_EXCEPTION) return 0;
  try {
    SeenCode& code = code_in(frame);
    if (what == PyTrace_RETURN) {
      code.returns_only_floats = code.returns_only_floats != false && result != nullptr && PyFloat_Check(result);
    } else if (code.counts) {
      (what == PyTrace_CALL ? trace_instructions : observe)(code, frame);
    }
    return 0;
  } catch (py::error_already_set& error) {
    error.restore();
    return -1;
  }
}

class RangeLoop final : public steps::Loop {
 public:
  explicit RangeLoop(py::object iterator) : iterator_(share(std::move(iterator))) {}

  // The loop holds the only other reference.
  std::optional<std::int64_t> left() override {
    if (iterator_->ref_count() == 1) return std::nullopt;
    return PyObject_LengthHint(iterator_->ptr(), 0);
  }

  void leave_out(std::int64_t rounds) override {
    constexpr bool kCountsFromTheStart = PY_VERSION_HEX < 0x030C0000;
    iterator_->attr("__setstate__")(rounds + (kCountsFromTheStart ? length - left().value_or(0) : 0));
  }

 private:
  Shared iterator_;
};

PyObject* iterate_range(PyObject* range) {
  Interpreter& state = interpreter();
  PyObject* const iterator = state.iterate_range(range);
  PyFrameObject* const frame =
      state.on_loop && std::this_thread::get_id() == state.thread ? PyEval_GetFrame() : nullptr;
  if (iterator == nullptr || frame == nullptr || Py_TYPE(iterator) != &PyRangeIter_Type) return iterator;
  const SeenCode& code = code_in(frame);
  const Py_ssize_t length = code.counts ? PyObject_LengthHint(iterator, 0) : 0;
  if (length < 2) return iterator;
  auto loop = std::make_shared<RangeLoop>(py::reinterpret_borrow<py::object>(iterator));
  loop->place = with_line(1, code, frame);
  loop->length = length;
  loop->first_number = py::handle(range).attr("start").cast<std::int64_t>();
  state.on_loop(std::move(loop));
  return iterator;
}

}  // namespace

std::uint64_t running_place() {
  std::uint64_t place = 1;
  for_each_frame([&](const SeenCode& code, PyFrameObject* frame) { place = with_line(place, code, frame); });
  if (interpreter().places.insert(place).second) note_running_code();
  return place;
}

void note_running_code() {
  for_each_frame([](SeenCode& code, PyFrameObject* frame) { code.has_run.at(PyFrame_GetLasti(frame)) = true; });
}

// A loop's iterator cannot be reached from its frame, so the function that makes one is replaced, for good.
std::shared_ptr<void> watch_ranges(std::function<void(std::shared_ptr<steps::Loop>)> on_loop) {
  Interpreter& state = interpreter();
  if (state.iterate_range == nullptr) state.iterate_range = std::exchange(PyRange_Type.tp_iter, iterate_range);
  state.on_loop = std::move(on_loop);
  state.codes.clear();
  state.places.clear();
  state.thread = std::this_thread::get_id();
  return {nullptr, [](void* /*nothing*/) { interpreter().on_loop = nullptr; }};
}

void bind_running_code(py::module_& module) {
  interpreter().is_model_code = py::module_::import("dryfit._errors").attr("is_model_code");
  module.def("running_place", running_place);
  module.def(
      "trace_code",
      [](py::object watcher, const py::iterable& only) {
        interpreter().only.clear();
        for (const py::handle code : only) interpreter().only.insert(&seen_code(code));
        interpreter().watcher = std::move(watcher);
        const bool traces = !interpreter().watcher.is_none();
        if (traces) for_each_frame(trace_instructions);
        PyEval_SetTrace(traces ? trace : nullptr, nullptr);
      },
      py::arg("watcher"), py::arg("only") = py::tuple(),
      "Notes each instruction that runs, in all code or `only` in some. Before those of `watcher.offsets_in`, it calls "
      "`watcher.observe` now and then. None stops.");
  module.def("returns_only_floats", [](const py::handle& code) { return seen_code(code).returns_only_floats == true; });
  module.def("set_traced_step", [](std::int64_t step) { interpreter().step = step; });
  module.def("call_untraced", [](const py::function& function, const py::args& arguments) {
    PyThreadState_EnterTracing(PyThreadState_Get());
    const auto resume = c10::make_scope_exit([] { PyThreadState_LeaveTracing(PyThreadState_Get()); });
    return function(*arguments);
  });
  module.def("offsets_seen", [](const py::handle& code) {
    const std::vector<bool>& has_run = seen_code(code).has_run;
    std::set<std::size_t> offsets;
    for (std::size_t offset = 0; offset < has_run.size(); ++offset) {
      if (has_run[offset]) offsets.insert(offset);
    }
    return offsets;
  });
}

}  // namespace dryfit::python
