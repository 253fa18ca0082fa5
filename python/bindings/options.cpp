#include "bindings.h"
#include "core/options/option_table.h"

namespace dryfit::python {
namespace {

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
      throw UsageError(py::str("{}={!r} has the wrong type, or overflows. See 'dryfit estimate -h'.")
                           .format(option.keyword(), given));
    }
  });
}

Options make_options(const py::dict& keywords, CommandName command, std::vector<std::string> known) {
  for (const Option& option : option_table()) {
    if (option.commands.contains(command)) known.push_back(option.keyword());
  }
  GivenOptions options;
  for (const auto& [key, given] : keywords) {
    const auto keyword = key.cast<std::string>();
    const auto option = std::ranges::find(option_table(), keyword, &Option::keyword);
    if (option == option_table().end()) {
      throw UsageError(py::str("Unknown option '{}'. {}The options are {}.")
                           .format(key, suggest_option(keyword, known), py::str(", ").attr("join")(known)));
    }
    if (given.is_none()) continue;
    set_option(options.values, *option, given);
    options.given.insert(option->name);
  }
  refuse_other_options(command, options);
  return options.values;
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
  module.def("make_options", make_options, py::arg("keywords"), py::arg("command"), py::arg("also"));
  module.def("did_you_mean", did_you_mean);
}

}  // namespace dryfit::python
