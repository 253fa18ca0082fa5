#include <c10/core/GradMode.h>

#include "device/following/skipper.h"
#include "object_state.h"
#include "records.h"
#include "running_code.h"
#include "steps/pacer.h"
#include "steps/trend.h"

namespace dryfit::python {
namespace {

using device::Chronicle;
using steps::Action;

/// A pass through a data loader, which Python counts down.
struct PassLoop final : steps::Loop {
  std::optional<std::int64_t> left() override { return batches_left; }
  void leave_out(std::int64_t /*rounds*/) override {
    batches_left = 0;
    is_shortened = true;
  }

  std::optional<std::int64_t> batches_left;
  bool is_shortened = false;
};

/// Puts a Skipper's questions about a call to Python's objects.
class CallSkipper {
 public:
  CallSkipper(const std::shared_ptr<Chronicle>& chronicle, py::object questions)
      : skipper(std::make_shared<device::Skipper>(chronicle)),
        reader(std::move(questions)),
        ranges_(
            watch_ranges([chronicle](std::shared_ptr<steps::Loop> loop) { chronicle->add_loop(std::move(loop)); })) {}

  /// For a call that is skipped, a pair of its results and their form. For any other, the Action.
  py::object begin(const py::handle& owner, const py::handle& state, const py::handle& arguments, std::uint64_t place,
                   bool expects_backward) {
    const steps::Caller caller{reinterpret_cast<std::uintptr_t>(owner.ptr()), place, c10::GradMode::is_enabled()};
    if (const std::optional<Action> action = skipper->settled(caller)) return py::cast(*action);
    StateReader::State read = reader.read(state, arguments);
    own_state_ = read.own;
    read.call.key.caller = caller;
    read.call.expects_backward = expects_backward;
    const auto [action, results, form] = skipper->begin_call(read.call);
    if (action == Action::skip) return py::make_tuple(results, *std::static_pointer_cast<py::object>(form));
    // Reading again afterwards would give the weights that a sharded model has gathered.
    if (action == Action::learn) open_ = std::move(read.call);
    return py::cast(action);
  }

  void end(const py::handle& state, const py::handle& arguments, const std::vector<at::Tensor>& results,
           const py::object& form, std::int64_t form_digest) {
    if (reader.read(state, arguments).own != own_state_) return reject();
    skipper->end_call(std::exchange(open_, {}), results, share(form), form_digest);
  }

  void reject() {
    open_ = {};
    skipper->reject_call();
  }

  std::shared_ptr<device::Skipper> skipper;
  StateReader reader;

 private:
  std::shared_ptr<void> ranges_;
  device::ModelCall open_;
  std::uint64_t own_state_ = 0;
};

void bind_skipper(py::module_& module) {
  py::enum_<Action>(module, "Action")
      .value("learn", Action::learn)
      .value("run", Action::run)
      .value("descend", Action::descend);
  module.attr("STAND_IN_NAME") = device::kStandInName;
  py::class_<CallSkipper>(module, "Skipper")
      .def(py::init<const std::shared_ptr<Chronicle>&, py::object>())
      .def("begin_call", &CallSkipper::begin)
      .def("end_call", &CallSkipper::end)
      .def("reject_call", &CallSkipper::reject)
      .def("begin_backward", [](CallSkipper& self, const std::vector<at::Tensor>& roots,
                                bool is_plain) { self.skipper->begin_backward(roots, is_plain); })
      .def("end_backward", [](CallSkipper& self, bool is_plain) { self.skipper->end_backward(is_plain); })
      .def("wake", [](CallSkipper& self) { self.skipper->wake(); })
      .def("clear_casts", [](CallSkipper& self) { self.skipper->clear_casts(); })
      .def("end_step", [](CallSkipper& self) { self.skipper->end_step(); })
      .def("last_new_sizes", [](CallSkipper& self) { return self.skipper->last_new_sizes(); })
      .def("has_missed_a_backward_pass", [](CallSkipper& self) { return self.skipper->has_missed_a_backward_pass(); })
      .def(
          "measure",
          [](CallSkipper& self, const py::handle& batch) {
            StateReader::State read = self.reader.read(py::none(), batch);
            return std::tuple(read.elements, read.pairs, std::move(read.call.key.sizes), std::move(read.call.inputs));
          },
          "A batch's elements, its pairs of positions, all its sizes, and its tensors.");
}

void bind_pacer(py::module_& module) {
  using steps::Pacer;
  py::enum_<Pacer::Order>(module, "Order")
      .value("go_on", Pacer::Order::go_on)
      .value("study", Pacer::Order::study)
      .value("judge", Pacer::Order::judge)
      .value("stop", Pacer::Order::stop);
  py::class_<Pacer>(module, "Pacer")
      .def(py::init<double>())
      .def("next", &Pacer::next)
      .def("judge", &Pacer::judge)
      .def("seconds_left", &Pacer::seconds_left)
      .def_property_readonly("is_studying", &Pacer::is_studying)
      .def_property_readonly("shortens", &Pacer::shortens)
      .def_property_readonly("is_hurried", &Pacer::is_hurried);
  py::enum_<steps::Shortening>(module, "Shortening")
      .value("passes", steps::Shortening::passes)
      .value("loops", steps::Shortening::loops)
      .value("hurried", steps::Shortening::hurried);
  py::class_<steps::Trend>(module, "Trend")
      .def(py::init<>())
      .def("note", &steps::Trend::note)
      .def("has_moved", &steps::Trend::has_moved)
      .def("counts", &steps::Trend::counts);
  module.def("describe_progress", steps::describe_progress);
}

}  // namespace

void bind_following(py::module_& module) {
  bind_pacer(module);
  py::class_<LoaderPass> pass(module, "LoaderPass");
  pass.def(py::init<>());
  DRYFIT_BIND(pass, def_readwrite, trains, batches, real_batches, batches_read, largest);
  py::class_<PassLoop, std::shared_ptr<PassLoop>> loop(module, "PassLoop");
  DRYFIT_BIND(loop, def_readwrite, batches_left, is_shortened);
  py::class_<Chronicle, std::shared_ptr<Chronicle>>(module, "Chronicle")
      .def(py::init<std::size_t>())
      .def("begin_model_call", &Chronicle::begin_model_call)
      .def("begin_saving", &Chronicle::begin_saving)
      .def("end_step", &Chronicle::end_step)
      .def("finish",
           [](Chronicle& self, bool has_ended, bool is_length_known, std::optional<std::vector<LoaderPass>> passes) {
             self.finish(has_ended, is_length_known, passes ? std::optional(LookAhead{*passes}) : std::nullopt);
           })
      .def("begin_pass",
           [](Chronicle& self, std::int64_t batches) {
             auto begun = std::make_shared<PassLoop>();
             begun->place = running_place();
             begun->batches_left = begun->length = batches;
             self.add_loop(begun);
             return begun;
           })
      .def("can_shorten", &Chronicle::can_shorten)
      .def("shorten", &Chronicle::shorten)
      .def("grows", &Chronicle::grows)
      .def_property_readonly("omitted_steps", &Chronicle::omitted_steps)
      .def_property_readonly("has_shortened", &Chronicle::has_shortened)
      .def_property_readonly("steps_left", &Chronicle::steps_left)
      .def_property_readonly("peak_bytes", &Chronicle::peak_bytes)
      .def_property_readonly("last_larger_step", &Chronicle::last_larger_step);
  bind_skipper(module);
}

}  // namespace dryfit::python
