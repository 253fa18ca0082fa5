#include "measure/fingerprint.h"

#include <fmt/format.h>
#include <zlib.h>

#include "base/text.h"
#include "dryfit/units.h"

namespace dryfit {
namespace {

std::string shape_and_dtype(const at::Tensor& tensor) {
  const std::string dtype(c10::getDtypeNames(tensor.scalar_type()).first);
  return tensor.dim() == 0 || tensor.is_nested() ? dtype : format_shape(tensor.sizes().vec()) + " " + dtype;
}

// Zlib's, because std::hash need not give the same value in the next run.
std::uint64_t layers_checksum(const Model& model) {
  std::string text;
  for (const ModelPart& part : model.parts()) {
    text += fmt::format("{} {}\n", part.name, part.types.empty() ? "" : part.types.front());
    for (const auto& [name, tensor] : part.parameters) {
      text += fmt::format("{} {} {}\n", name, shape_and_dtype(tensor), tensor.requires_grad());
    }
  }
  const std::vector<Bytef> bytes(text.begin(), text.end());
  return crc32_z(0, bytes.data(), bytes.size());
}

std::string describe_inputs(const Model& model) {
  std::vector<std::string> inputs;
  for (const at::Tensor& input : model.inputs()) inputs.push_back(shape_and_dtype(input));
  return inputs.empty() ? "none" : join(inputs, ", ");
}

}  // namespace

std::string fingerprint(const Model& model) {
  std::int64_t parameters = 0;
  for (const auto& [name, tensor] : model.parameters()) parameters += tensor.numel();
  return fmt::format("{} parameters, layer checksum {:08x} and inputs {}", format_count(parameters),
                     layers_checksum(model), describe_inputs(model));
}

}  // namespace dryfit
