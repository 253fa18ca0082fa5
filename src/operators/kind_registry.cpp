// The kinds of operator that `dryfit operator` knows by name.

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "dryfit/error.h"
#include "operators/analysis.h"

namespace dryfit {
namespace operators {
namespace {

struct Registry {
  std::vector<BuiltinOperator> kinds = builtin_operators();
  std::function<OperatorFactory(const std::string&)> source;
};

// Never destroyed: its entries may hold objects of an interpreter that has already gone.
Registry& registry() {
  static auto* const table = new Registry();
  return *table;
}

}  // namespace
}  // namespace operators

std::vector<std::string> operator_kinds() {
  std::vector<std::string> names;
  for (const operators::BuiltinOperator& entry : operators::registry().kinds) names.push_back(entry.kind);
  return names;
}

void register_operator(const std::string& kind, OperatorFactory factory) {
  if (std::ranges::count(operator_kinds(), kind) > 0) {
    throw UsageError(
        fmt::format("An operator named '{}' is already registered. Choose another name.", printable(kind)));
  }
  operators::registry().kinds.push_back({kind, "", std::move(factory)});
}

void set_operator_source(std::function<OperatorFactory(const std::string& spec)> source) {
  operators::registry().source = std::move(source);
}

OperatorReport analyze_operator(std::string_view kind, const OperatorOptions& options) {
  for (const operators::BuiltinOperator& entry : operators::registry().kinds) {
    if (entry.kind != kind) continue;
    OperatorReport report = analyze_operator(kind, entry.factory, options);
    if (!entry.description.empty()) {
      report.assumptions.insert(report.assumptions.begin(),
                                fmt::format("The built-in '{}' is {}.", kind, entry.description));
    }
    return report;
  }
  if ((kind.ends_with(".py") || kind.find(".py:") != std::string_view::npos) && operators::registry().source) {
    return analyze_operator(kind, operators::registry().source(std::string(kind)), options);
  }
  throw UsageError(fmt::format("Unknown operator kind '{}'. {}A KIND is {} or, in Python, FILE.py:FUNCTION.",
                               printable(kind), did_you_mean(kind, operator_kinds()), join(operator_kinds(), ", ")));
}

}  // namespace dryfit
