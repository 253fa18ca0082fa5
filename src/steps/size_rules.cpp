#include "steps/size_rules.h"

#include <algorithm>

namespace dryfit::steps {

std::int64_t SizeRules::Rule::apply(const Sizes& arguments) const {
  return ((first ? arguments[*first] : 1) * (second ? arguments[*second] : 1)) + offset;
}

SizeRules::SizeRules(const std::vector<Example>& examples) {
  constexpr std::size_t kFewestExamples = 8;
  constexpr std::size_t kMostSizes = 64;
  if (examples.size() < kFewestExamples || examples[0].arguments.size() > kMostSizes) return;
  const Example& model = examples[0];
  const auto all = [&](const auto& holds) { return std::ranges::all_of(examples, holds); };
  if (!all([&](const Example& each) {
        return each.arguments.size() == model.arguments.size() && each.results.size() == model.results.size();
      }))
    return;
  std::vector<Rule> forms = {{}};
  for (std::size_t first = 0; first < model.arguments.size(); ++first) {
    const bool is_fixed = all([&](const Example& each) { return each.arguments[first] == model.arguments[first]; });
    fixed_.push_back(is_fixed ? std::optional(model.arguments[first]) : std::nullopt);
    if (is_fixed) continue;
    forms.push_back({first});
    for (std::size_t second = 0; second < model.arguments.size(); ++second) forms.push_back({first, second});
  }
  for (std::size_t index = 0; index < model.results.size(); ++index) {
    std::vector<Rule>& fitting = rules_.emplace_back();
    for (Rule rule : forms) {
      rule.offset = model.results[index] - rule.apply(model.arguments);
      if (all([&](const Example& each) { return rule.apply(each.arguments) == each.results[index]; }))
        fitting.push_back(rule);
    }
  }
}

std::optional<Sizes> SizeRules::apply(const Sizes& arguments) const {
  const auto is_as_seen = [](std::optional<std::int64_t> fixed, std::int64_t size) {
    return fixed.value_or(size) == size;
  };
  if (fixed_.empty() || !std::ranges::equal(fixed_, arguments, is_as_seen)) return std::nullopt;
  Sizes results;
  for (const std::vector<Rule>& fitting : rules_) {
    if (fitting.empty()) return std::nullopt;
    const std::int64_t size = results.emplace_back(fitting[0].apply(arguments));
    const auto agrees = [&](const Rule& rule) { return rule.apply(arguments) == size; };
    if (size < 1 || !std::ranges::all_of(fitting, agrees)) return std::nullopt;
  }
  return results;
}

}  // namespace dryfit::steps
