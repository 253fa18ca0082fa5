#pragma once

#include "bindings.h"
#include "protocols.h"
#include "report/result_fields.h"

// DRYFIT_BIND(bound, def_readonly, a, b) binds the fields a and b under their own names.
#define DRYFIT_BIND(bound, how, ...)                                                   \
  [](auto& target) {                                                                   \
    const auto visit = [&](const char* name, auto field) { target.how(name, field); }; \
    DRYFIT_FIELDS(std::remove_cvref_t<decltype(target)>::type, __VA_ARGS__);           \
  }(bound)

namespace dryfit::python {

/// A class with the attributes that report/result_fields.h lists for the type, if any.
template <typename Type, typename... Extra>
py::class_<Type> bind_fields(py::module_& module, const char* name, const Extra&... extra) {
  py::class_<Type> bound(module, name, extra...);
  if constexpr (HasFields<Type>) {
    list_fields(Of<Type>(), [&]<typename Field>(const char* key, const Field& field) {
      if constexpr (std::is_member_object_pointer_v<Field>) {
        bound.def_readonly(key, field);
      } else {
        bound.def_property_readonly(key, field);
      }
    });
  }
  return bound;
}

/// A part of a result. It also gets a `repr` and `to_dict`.
template <typename Type, typename... Extra>
py::class_<Type> bind_record(py::module_& module, const char* name, const Extra&... extra) {
  py::class_<Type> bound = bind_fields<Type>(module, name, extra...);
  add_record(bound);
  return bound;
}

/// Adds every format to a class whose objects convert to a Result.
template <typename Result>
void add_reports(const py::handle& type) {
  const auto add = [&](const char* name, const auto& method, const auto&... extra) {
    type.attr(name) = py::cpp_function(method, py::name(name), py::is_method(type), extra...);
  };
  add("to_json", [](const Result& self) { return to_json(self); });
  add("to_dict", [](const Result& self) { return py::module_::import("json").attr("loads")(to_json(self)); });
  for (const auto& [name, format] : {std::pair("__str__", Format::text),
                                     {"__repr__", Format::text},
                                     {"to_html", Format::html},
                                     {"_repr_html_", Format::notebook},
                                     {"to_markdown", Format::markdown},
                                     {"to_csv", Format::csv}}) {
    add(name, [format](const Result& self) { return render(self, format); }, WithoutGil());
  }
  add(
      "write_report",
      [](const Result& self, const std::filesystem::path& path, const std::optional<std::string>& format, bool force) {
        write_report(self, path, format ? std::optional(parse_format(*format)) : std::nullopt, force);
      },
      py::arg("path"), py::arg("format") = py::none(), py::arg("force") = false, WithoutGil(),
      "Writes .html, .md, .csv, .json, .txt, .trace.json (Perfetto) or .pickle (PyTorch's memory viewer).");
}

/// A whole result, with its reports.
template <typename Result, typename... Extra>
py::class_<Result> bind_result(py::module_& module, const char* name, const Extra&... extra) {
  py::class_<Result> bound = bind_fields<Result>(module, name, extra...);
  add_reports<Result>(bound);
  return bound;
}

}  // namespace dryfit::python
