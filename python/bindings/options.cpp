#include "base/text.h"
#include "bindings.h"
#include "cli/request.h"

namespace dryfit::python {
namespace {

using cli::CommandOption;
using cli::Request;

UsageError wrong_type(const std::string& name, const py::handle& given) {
  return UsageError(
      py::str("{}={!r} has the wrong type, or overflows. See the command's -h.").format(keyword_of(name), given));
}

void set_option(Options& options, const Option& option, const py::handle& given) {
  option.visit(options, [&]<typename Value>(Value& value) {
    constexpr bool kIsList = std::is_same_v<Value, Option::Shape> || std::is_same_v<Value, Option::Words>;
    try {
      if ((kIsList || option.name == "rank") && py::isinstance<py::str>(given)) {
        option.read(options, given.cast<std::string>());
      } else {
        value = given.cast<Value>();
        if (option.name == "rank") options.job.ranks = Ranks::chosen;
      }
    } catch (const py::cast_error&) {
      throw wrong_type(option.name, given);
    }
  });
}

/// A keyword's value as it would be typed after the flag.
std::string text_of(const CommandOption& option, const py::handle& given) {
  const py::module_ os = py::module_::import("os");
  if (option.placeholder.empty()) {
    if (PyNumber_Check(given.ptr()) == 0) throw wrong_type(option.name, given);
    return py::bool_(py::reinterpret_borrow<py::object>(given)) ? "" : "off";
  }
  if (py::isinstance<py::str>(given) || py::isinstance<py::bytes>(given) || py::isinstance(given, os.attr("PathLike")))
    return os.attr("fsencode")(given).cast<std::string>();
  if (option.placeholder == "FILE" || option.placeholder == "FOLDER") throw wrong_type(option.name, given);
  if (!py::isinstance<py::iterable>(given)) return py::str(given);
  std::vector<std::string> words;
  for (const py::handle each : given) words.push_back(py::str(each));
  return join(words, ",");
}

/// With `only_the_step`, the command's own options are unknown.
Request make_request(const py::dict& keywords, CommandName command, std::vector<std::string> known,
                     bool only_the_step) {
  std::map<std::string, const CommandOption*> own;
  for (const CommandOption& option : cli::command_option_table()) {
    if (!only_the_step && option.commands.contains(command)) own[known.emplace_back(keyword_of(option.name))] = &option;
  }
  for (const Option& option : option_table()) {
    if (option.commands.contains(command)) known.push_back(option.keyword());
  }
  Request request;
  for (const auto& [key, given] : keywords) {
    const auto keyword = key.cast<std::string>();
    const auto option = std::ranges::find(option_table(), keyword, &Option::keyword);
    if (!own.contains(keyword) && option == option_table().end()) {
      throw UsageError(py::str("Unknown option '{}'. {}The options are {}.")
                           .format(key, suggest_option(keyword, known), join(known, ", ")));
    }
    if (given.is_none()) continue;
    if (own.contains(keyword) && own[keyword]->repeats &&
        (py::isinstance<py::list>(given) || py::isinstance<py::tuple>(given))) {
      for (const py::handle each : given) own[keyword]->set(request, text_of(*own[keyword], each));
    } else if (own.contains(keyword)) {
      own[keyword]->set(request, text_of(*own[keyword], given));
    } else {
      set_option(request.values, *option, given);
      request.given.insert(option->name);
    }
  }
  refuse_other_options(command, request);
  return request;
}

}  // namespace

void bind_options(py::module_& module) {
  py::enum_<CommandName>(module, "CommandName")
      .value("estimate", CommandName::estimate)
      .value("fit", CommandName::fit)
      .value("run", CommandName::run)
      .value("measure", CommandName::measure)
      .value("profile", CommandName::profile);
  py::class_<Options> options(module, "Options");
  options.def(py::init<>()).def_readwrite("job", &Options::job);
  for (const Option& option : option_table()) {
    const auto bind_field = [&]<typename Value, typename Owner>(Value Owner::* field) {
      if constexpr (std::is_same_v<Owner, Options>) options.def_readwrite(option.keyword().c_str(), field);
    };
    std::visit(bind_field, option.field);
  }
  py::class_<MeasureOptions>(module, "MeasureOptions")
      .def_readwrite("cases", &MeasureOptions::cases)
      .def("set_progress",
           [](MeasureOptions& self, py::object tell) {
             self.progress = [held = share(std::move(tell))](const std::string& line) {
               in_python([&] { (*held)(line); });
             };
           })
      .def("set_clock", [](MeasureOptions& self, py::object clock) {
        self.clock = [held = share(std::move(clock))] { return in_python([&] { return (*held)().cast<double>(); }); };
      });
  const py::class_<ProfileOptions> profile(module, "ProfileOptions");
  py::class_<Request>(module, "Request")
      .def(py::init(&make_request), py::arg("keywords"), py::arg("command"), py::arg("also"), py::arg("only_the_step"))
      .def_property_readonly("options", [](const Request& self) { return self.values; })
      .def_readonly("measure", &Request::measure)
      .def_property_readonly("profile", &Request::profile_options);
  module.def("did_you_mean", did_you_mean);
}

}  // namespace dryfit::python
