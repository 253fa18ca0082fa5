#include "dryfit/gradient_case.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "base/text.h"
#include "dryfit/error.h"

namespace dryfit {
namespace {

struct CaseFlag {
  std::string_view name;
  bool GradientCase::* field;
};

// The first eight are in the order of ParameterClass.
constexpr std::array<CaseFlag, 11> kCaseFlags = {{{"grad_linear_weights", &GradientCase::grad_linear_weights},
                                                  {"grad_linear_bias", &GradientCase::grad_linear_bias},
                                                  {"grad_conv_weights", &GradientCase::grad_conv_weights},
                                                  {"grad_conv_bias", &GradientCase::grad_conv_bias},
                                                  {"grad_norm_weights", &GradientCase::grad_norm_weights},
                                                  {"grad_norm_bias", &GradientCase::grad_norm_bias},
                                                  {"grad_embed_weights", &GradientCase::grad_embed_weights},
                                                  {"grad_other", &GradientCase::grad_other},
                                                  {"grad_input", &GradientCase::grad_input},
                                                  {"surgical_first", &GradientCase::surgical_first},
                                                  {"surgical_last", &GradientCase::surgical_last}}};

bool named_case_sets(const std::string& name, std::string_view flag) {
  const bool is_parameter_flag = flag.starts_with("grad_") && flag != "grad_input";
  if (name == "all") return is_parameter_flag;
  if (name == "surgical-first") return is_parameter_flag || flag == "surgical_first";
  if (name == "surgical-last") return is_parameter_flag || flag == "surgical_last";
  return flag.starts_with("grad_" + name);
}

std::vector<std::string> flag_words() {
  std::vector<std::string> words;
  for (const CaseFlag& flag : kCaseFlags) {
    words.emplace_back(flag.name);
    if (flag.name.starts_with("grad_")) words.push_back(fmt::format("no_{}", flag.name));
  }
  return words;
}

bool is_among(const std::vector<std::string>& words, std::string_view word) {
  return std::ranges::find(words, word) != words.end();
}

[[noreturn]] void refuse_case_word(const std::string& word) {
  std::vector<std::string> known = flag_words();
  std::ranges::copy(case_names(), std::back_inserter(known));
  throw UsageError(fmt::format("Unknown case '{}'. {}Choose from {}, or flags such as grad_input+no_grad_conv_weights.",
                               printable(word), did_you_mean(word, known), join(case_names(), ", ")));
}

[[noreturn]] void refuse_contradiction(std::string_view first, std::string_view second) {
  throw UsageError(fmt::format("A case cannot have both {} and {}. Drop one of them.", first, second));
}

void check_names_survive(const std::vector<std::string>& names, const GradientCase& result) {
  for (const std::string& name : names) {
    const auto survives = [&](const CaseFlag& flag) { return named_case_sets(name, flag.name) && result.*flag.field; };
    if (std::ranges::none_of(kCaseFlags, survives)) refuse_contradiction(name, "flags that turn all of it off");
  }
  // A surgical case trains a quarter of the layers. Joined to another case, it would silently narrow that one too.
  const auto is_surgical = [](const std::string& name) { return name.starts_with("surgical"); };
  if (const auto surgical = std::ranges::find_if(names, is_surgical); surgical != names.end()) {
    for (const std::string& name : names) {
      if (name != *surgical && name != "input") refuse_contradiction(*surgical, name);
    }
  }
}

}  // namespace

std::string_view to_string(ParameterClass kind) {
  return kCaseFlags.at(static_cast<std::size_t>(kind)).name.substr(std::string_view("grad_").size());
}

bool GradientCase::differentiates(ParameterClass kind) const {
  return this->*kCaseFlags.at(static_cast<std::size_t>(kind)).field;
}

std::string to_string(const GradientCase& gradient_case) {
  std::vector<std::string> words;
  for (const auto& [name, field] : kCaseFlags) {
    const bool on = gradient_case.*field;
    if (on != GradientCase().*field) words.push_back(fmt::format("{}{}", on ? "" : "no_", name));
  }
  return words.empty() ? "no_grad_input" : join(words, "+");
}

std::vector<std::string> case_names() {
  return {"all", "input", "conv", "linear", "norm", "surgical-first", "surgical-last"};
}

GradientCase parse_case(const std::vector<std::string>& words) {
  std::vector<std::string> names;
  std::map<std::string, bool, std::less<>> flags;
  for (const std::string& given : words) {
    std::string word = lower_case(trim(given));
    if (is_among(case_names(), word)) {
      names.push_back(word);
      continue;
    }
    std::ranges::replace(word, '-', '_');
    if (!is_among(flag_words(), word)) refuse_case_word(given);
    const bool on = !word.starts_with("no_");
    const std::string flag = on ? word : word.substr(3);
    if (flags.emplace(flag, on).first->second != on) refuse_contradiction(flag, "no_" + flag);
  }
  GradientCase result;
  for (const CaseFlag& flag : kCaseFlags) {
    const auto sets = [&](const std::string& name) { return named_case_sets(name, flag.name); };
    if (!names.empty()) result.*flag.field = std::ranges::any_of(names, sets);
    if (const auto found = flags.find(flag.name); found != flags.end()) result.*flag.field = found->second;
  }
  if (result.surgical_first && result.surgical_last) refuse_contradiction("surgical_first", "surgical_last");
  check_names_survive(names, result);
  return result;
}

GradientCase parse_case(std::string_view text) {
  std::string joined(text);
  std::ranges::replace_if(joined, [](char letter) { return letter == ',' || letter == ' '; }, '+');
  std::vector<std::string> words = split(joined, '+');
  std::erase(words, "");
  if (words.empty()) refuse_case_word(std::string(text));
  return parse_case(words);
}

std::vector<std::string> parse_case_list(std::string_view text) {
  std::vector<std::string> cases;
  for (const std::string& part : split(text, ',')) {
    const std::string name = lower_case(trim(part));
    parse_case(name);
    if (!is_among(cases, name)) cases.push_back(name);
  }
  if (cases.empty()) refuse_case_word("");
  return cases;
}

void validate_cases(Options options, const std::vector<std::string>& cases) {
  validate(options);
  if (!cases.empty() && !options.gradient_case.empty()) throw UsageError("Give --case or --cases, not both.");
  for (const std::string& name : cases) {
    parse_case(name);
    options.gradient_case = name;
    validate(options);
  }
}

}  // namespace dryfit
