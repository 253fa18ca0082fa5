#include "dryfit/recording.h"

#include <fmt/format.h>

#include <array>

#include "dryfit/units.h"

namespace dryfit {

std::string_view to_string(Activity activity) {
  constexpr std::array kNames = {"set-up", "training", "validation", "saving", "after training"};
  return kNames.at(static_cast<std::size_t>(activity));
}

std::string_view to_string(Phase phase) {
  constexpr std::array kNames = {"setup", "forward", "recompute", "backward", "optimizer"};
  return kNames.at(static_cast<std::size_t>(phase));
}

std::string_view to_string(Category category) {
  constexpr std::array kNames = {"parameters", "buffers",     "gradients",   "optimizer",
                                 "inputs",     "activations", "temporaries", "workspace"};
  return kNames.at(static_cast<std::size_t>(category));
}

std::string_view to_string(KernelKind kind) {
  constexpr std::array kNames = {"elementwise", "reduction",    "matmul",        "convolution", "depthwise_convolution",
                                 "attention",   "recurrent",    "normalization", "pooling",     "indexing",
                                 "sorting",     "multi_tensor", "transfer",      "collective",  "host"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string Recording::module_name(Index module) const {
  if (module == kNone) return "";
  return modules[module].name.empty() ? modules[module].type : modules[module].name;
}

std::string Recording::source_text(Index source) const {
  if (source == kNone) return "";
  return fmt::format("{}:{}", sources[source].file, sources[source].line);
}

std::vector<std::string> Recording::operation_names() const {
  std::vector<std::string> list;
  for (const Event& event : events) {
    if (event.kind == EventKind::operation) list.push_back(signatures[event.subject].name);
  }
  return list;
}

std::string Recording::tensor_text(Index tensor) const {
  return tensor == kNone ? "" : fmt::format("{} {}", tensors[tensor].dtype, format_shape(tensors[tensor].shape));
}

}  // namespace dryfit
