#include "core/timing/weight_gradients.h"

#include "core/analysis/analysis.h"

namespace dryfit {
namespace {

// A file may hold any numbers, and an unsigned product cannot overflow.
std::int64_t matrix_elements(std::int64_t rows, std::int64_t columns) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(rows) * static_cast<std::uint64_t>(columns));
}

}  // namespace

WeightGradientFinder::WeightGradientFinder(const Recording& recording) : recording_(recording) {
  const ModuleFinder finder(recording);
  for (const Parameter& parameter : recording.parameters) {
    std::set<std::int64_t>& owned = sizes_by_owner_[finder.owner_of(parameter.name)];
    if (!parameter.trainable) continue;
    owned.insert(parameter.elements);
    sizes_.insert(parameter.elements);
  }
}

// A module with no parameter of its own may use another's, as a tied output layer does.
bool WeightGradientFinder::is_trainable_size(Index module, std::int64_t elements) const {
  const auto owned = sizes_by_owner_.find(module);
  return (owned == sizes_by_owner_.end() ? sizes_ : owned->second).contains(elements);
}

double WeightGradientFinder::share_of(const Event& operation) {
  const Work& work = recording_.signatures[operation.subject].work;
  if (work.flops <= 0) return 0;
  if (work.kind != KernelKind::matmul) return work.weight_gradient_flops / work.flops;
  const MatrixShape& shape = work.matrix;
  if (operation.phase == Phase::forward) {
    const std::int64_t elements = matrix_elements(shape.batch, matrix_elements(shape.depth, shape.columns));
    if (is_trainable_size(operation.module, elements)) ++unpaired_[{operation.module, elements}];
    return 0;
  }
  const std::int64_t elements = matrix_elements(shape.batch, matrix_elements(shape.rows, shape.columns));
  const auto found = unpaired_.find({operation.module, elements});
  if (operation.phase != Phase::backward || found == unpaired_.end() || found->second == 0) return 0;
  --found->second;
  return 1;
}

}  // namespace dryfit
