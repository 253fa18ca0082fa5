#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace dryfit {

/// What a built model can say about itself for the report.
struct ModelFacts {
  std::optional<std::int64_t> batch;  ///< No value where the model's own inputs decide it.
  std::optional<std::int64_t> seq;
  std::vector<std::int64_t> input;
  std::vector<std::string> assumptions;
  std::int64_t blocks = 0;  ///< How many `--checkpoint-blocks` can choose from; known once the model has run.
  std::map<std::string, std::string> code;  ///< The Python that carried out an option, by the option's name.
  std::vector<std::string> techniques;      ///< Those beyond LoRA and checkpointing that `fit` may try on it.
};

}  // namespace dryfit
