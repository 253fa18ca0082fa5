#include "dryfit/error.h"
#include "dryfit/scope.h"
#include "dryfit/time_command.h"
#include "dryfit/timeable.h"
#include "measure/profile/recorded_cycle.h"
#include "records.h"

namespace dryfit::python {
namespace {

using LogDir = std::optional<std::filesystem::path>;

py::object torch_forms(const char* name) { return py::module_::import("dryfit._measuring.torch_profiler").attr(name); }

template <typename Base>
class PythonTimeable final : public Base, public py::trampoline_self_life_support {
 public:
  using Base::Base;

  void set_up() override { call_own("set_up"); }
  void tear_down() override { call_own("tear_down"); }
  void run(Profiler& profiler) override {
    if (!call_own("run", profiler.shared_from_this())) throw UsageError("A timeable must define run(self, profiler).");
  }

  [[nodiscard]] ProfilerArgs get_profiler_args(const LogDir& log_dir, bool record_shapes, bool profile_memory,
                                               bool with_stack) const override {
    return in_python([&] {
      const py::object self = py::cast(static_cast<const Base*>(this), py::return_value_policy::reference);
      return torch_forms("ask_for_args")(self, log_dir, record_shapes, profile_memory, with_stack)
          .template cast<ProfilerArgs>();
    });
  }

 private:
  template <typename... Arguments>
  bool call_own(const char* method, const Arguments&... arguments) {
    return in_python([&] {
      const py::function own = py::get_override<Base>(this, method);
      if (own) own(arguments...);
      return static_cast<bool>(own);
    });
  }
};

TimeableFactory timeable_factory(py::object make) {
  return [held = share(std::move(make))](double param_scale) {
    return in_python([&] { return (*held)(param_scale).cast<std::shared_ptr<Timeable>>(); });
  };
}

void bind_profile(py::module_& module) {
  const Schedule usual;
  py::class_<Schedule> schedule(module, "Schedule");
  schedule.def(py::init<std::int64_t, std::int64_t, std::int64_t, std::int64_t>(), py::arg("wait") = usual.wait,
               py::arg("warmup") = usual.warmup, py::arg("active") = usual.active, py::arg("repeat") = usual.repeat);
  list_fields(Of<Schedule>(), [&](const char* name, auto field) { schedule.def_readwrite(name, field); });
  add_record(schedule);
  schedule.def_property_readonly("total_steps", &Schedule::total_steps);
  bind_record<ProfiledOperation>(module, "ProfiledOperation");
  bind_record<PhaseSeconds>(module, "PhaseSeconds");
  auto profile = bind_result<Profile>(module, "Profile", py::dynamic_attr());
  DRYFIT_BIND(profile, def_readonly, traces, assumptions);
  profile.def_property_readonly("operations", [](const Profile& self) { return self.operations(); })
      .def("operations_by", &Profile::operations, py::arg("group_by"))
      .def("to_text", py::overload_cast<const Profile&, std::string_view, std::int64_t>(to_text),
           py::arg("group_by") = "", py::arg("top") = 20)
      .def_readonly("step_num", &Profile::total_steps)
      .def(
          "events", [](const py::object& self) { return torch_forms("events")(self); },
          "The events of all cycles, as torch.profiler gives them.")
      .def(
          "key_averages",
          [](const py::object& self, const py::args& args, const py::kwargs& kwargs) {
            return torch_forms("key_averages")(self, *args, **kwargs);
          },
          "As torch.profiler's, over all cycles.")
      .def(
          "export_chrome_trace",
          [](const Profile& self, const std::filesystem::path& path, bool /*use_python_export*/) {
            export_chrome_trace(self, path);
          },
          py::arg("path"), py::arg("use_python_export") = false, WithoutGil())
      .def("_kineto_results",
           [](const py::object& self) {
             py::list results;
             for (const auto& cycle : self.cast<const Profile&>().cycles) {
               results.append(py::cast(cycle->result.get(), py::return_value_policy::reference));
             }
             return results;
           })
      .def("save", &Profile::save, py::arg("path"), py::arg("force") = false)
      .def_static("load", &Profile::load, py::arg("path"));
}

void bind_timeable_registry(py::module_& module) {
  auto outcome = bind_record<TimedOutcome>(module, "TimedOutcome");
  DRYFIT_BIND(outcome, def_readonly, name, profile, error);
  module.def("register_timeable", [](const std::string& name, py::object make) {
    register_timeable(name, timeable_factory(std::move(make)));
  });
  module.def("list_timeables", list_timeables, "The names of the registered timeables.");
  module.def("time_timeable", py::overload_cast<std::string_view, const ProfileOptions&>(time_timeable), WithoutGil());
  module.def("time_timeable",
             py::overload_cast<const std::shared_ptr<const Workload>&, const ProfileOptions&>(time_timeable),
             WithoutGil());
  module.def("time_all_timeables", time_all_timeables, WithoutGil());
  module.def(
      "time_command",
      [](const std::vector<std::string>& command, const Schedule& schedule, const LogDir& log_dir, bool record_shapes,
         bool profile_memory, bool with_stack, bool with_modules, std::string_view network) {
        return time_command(command, {schedule, log_dir, record_shapes, profile_memory, with_stack, with_modules,
                                      parse_network(network)});
      },
      WithoutGil());
  module.attr("MODULE_MARK") = kModuleMark;
  module.def("set_profile_frontend", [](py::object load, py::object mark_modules) {
    profile_frontend().load = [held = share(std::move(load))](const std::string& spec) {
      return in_python([&]() -> std::pair<TimeableFactory, std::shared_ptr<const Workload>> {
        const py::object found = (*held)(typed_text(spec));
        if (py::isinstance<Workload>(found)) return {nullptr, found.cast<std::shared_ptr<const Workload>>()};
        return {found.is_none() ? nullptr : timeable_factory(found), nullptr};
      });
    };
    profile_frontend().mark_modules = [held = share(std::move(mark_modules))](bool marking) {
      in_python([&] { (*held)(marking); });
    };
  });
}

}  // namespace

void bind_timeables(py::module_& module) {
  bind_profile(module);
  py::class_<ProfilerArgs> args(module, "ProfilerArgs");
  args.def(py::init<>());
  DRYFIT_BIND(args, def_readwrite, schedule, log_dir, record_shapes, profile_memory, with_stack, with_modules, with_gpu,
              with_flops);
  args.def("set_custom_schedule",
           [](ProfilerArgs& self, py::object action_at) {
             self.custom_schedule = [held = share(std::move(action_at))](std::int64_t step) {
               const std::string action = in_python([&] { return (*held)(step).attr("name").cast<std::string>(); });
               if (action.starts_with("RECORD"))
                 return ScheduledStep{Schedule::Action::record, action == "RECORD_AND_SAVE"};
               return ScheduledStep{action == "NONE" ? Schedule::Action::wait : Schedule::Action::warm_up};
             };
           })
      .def("set_on_trace_ready", [](ProfilerArgs& self, py::object handle) {
        self.on_trace_ready = [held = share(std::move(handle))](const Profile& cycle) {
          in_python([&] { (*held)(Profile(cycle)); });
        };
      });
  py::class_<Profiler, py::smart_holder>(module, "Profiler")
      .def("step", &Profiler::step, "Ends a step.")
      .def("enter", &Profiler::enter, py::arg("phase"), "Names the phase until the next call or step.")
      .def_property_readonly("step_num", &Profiler::step_num);
  py::class_<RunningProfiler, Profiler, py::smart_holder>(module, "RunningProfiler")
      .def("finish", &RunningProfiler::finish)
      .def("stop", &RunningProfiler::stop);
  module.def("start_profiler", start_profiler);
  py::class_<Timeable, PythonTimeable<Timeable>, py::smart_holder> timeable(
      module, "Timeable", "Something to profile. A subclass defines run(profiler).");
  DRYFIT_BIND(timeable, def_readwrite, assumptions);
  timeable.def(py::init_alias<double>(), py::arg("param_scale") = 1.0)
      .def("set_up", [](const Timeable& /*self*/) {})
      .def("tear_down", [](const Timeable& /*self*/) {})
      .def(
          "get_profiler_args",
          [](const Timeable& self, const LogDir& log_dir, bool record_shapes, bool profile_memory, bool with_stack) {
            // These calls are not virtual, so that an override can build on them.
            const auto* training = dynamic_cast<const TrainingTimeable*>(&self);
            return training != nullptr
                       ? training->TrainingTimeable::get_profiler_args(log_dir, record_shapes, profile_memory,
                                                                       with_stack)
                       : self.Timeable::get_profiler_args(log_dir, record_shapes, profile_memory, with_stack);
          },
          py::arg("log_dir") = py::none(), py::arg("record_shapes") = true, py::arg("profile_memory") = true,
          py::arg("with_stack") = false)
      .def("_get_profiler_args",
           [](const py::object& self, const py::args& args, const py::kwargs& kwargs) {
             return torch_forms("usual_keywords")(self, *args, **kwargs);
           })
      .def(
          "time",
          [](const py::object& self, const LogDir& log_dir, bool record_shapes, bool profile_memory, bool with_stack,
             bool with_modules) {
            auto& own = self.cast<Timeable&>();
            own.name = py::str(py::getattr(self, "name", py::type::of(self).attr("__name__")));
            const py::gil_scoped_release released;
            return own.time(log_dir, record_shapes, profile_memory, with_stack, with_modules);
          },
          py::arg("log_dir") = py::none(), py::arg("record_shapes") = true, py::arg("profile_memory") = true,
          py::arg("with_stack") = false, py::arg("with_modules") = false)
      .def_property_readonly("param_scale", &Timeable::param_scale)
      .def("scaled", &Timeable::scaled, py::arg("size"), "A default size times param_scale, rounded up.");
  const Schedule usual;
  py::class_<TrainingTimeable, Timeable, PythonTimeable<TrainingTimeable>, py::smart_holder> training(
      module, "TrainingTimeable", "A loop of num_steps steps that calls profiler.step() after each.");
  training
      .def(py::init([](double param_scale, std::int64_t wait, std::int64_t warmup, std::int64_t active,
                       std::int64_t repeat) {
             return new PythonTimeable<TrainingTimeable>(param_scale, Schedule{wait, warmup, active, repeat});
           }),
           py::arg("param_scale") = 1.0, py::arg("wait") = usual.wait, py::arg("warmup") = usual.warmup,
           py::arg("active") = usual.active, py::arg("repeat") = usual.repeat)
      .def_readwrite("schedule", &TrainingTimeable::schedule)
      .def_property_readonly("num_steps", &TrainingTimeable::num_steps);
  for (const auto& [name, count] : {std::pair("wait", &Schedule::wait), std::pair("warmup", &Schedule::warmup),
                                    std::pair("active", &Schedule::active), std::pair("repeat", &Schedule::repeat)}) {
    training.def_property(
        name, [field = count](const TrainingTimeable& self) { return self.schedule.*field; },
        [field = count](TrainingTimeable& self, std::int64_t value) { self.schedule.*field = value; });
  }
  bind_timeable_registry(module);
}

}  // namespace dryfit::python
