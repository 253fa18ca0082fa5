#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace dryfit::steps {

using Sizes = std::vector<std::int64_t>;

/// How the sizes of a call's results follow from those of its arguments, as far as the calls that ran show.
class SizeRules {
 public:
  struct Example {
    Sizes arguments;
    Sizes results;
  };

  explicit SizeRules(const std::vector<Example>& examples);
  /// No value where the examples leave a doubt.
  [[nodiscard]] std::optional<Sizes> apply(const Sizes& arguments) const;

 private:
  /// The product of two arguments' sizes, plus a constant. One that is left out counts as 1.
  struct Rule {
    std::optional<std::size_t> first;
    std::optional<std::size_t> second;
    std::int64_t offset = 0;

    [[nodiscard]] std::int64_t apply(const Sizes& arguments) const;
  };

  std::vector<std::optional<std::int64_t>> fixed_;  ///< The arguments' sizes that never varied.
  std::vector<std::vector<Rule>> rules_;            ///< For each size of a result, all that fit.
};

}  // namespace dryfit::steps
