// Distances between all pairs of rows. Their gradients go through a buffer with a whole row for each pair.

#include "device/rules/rules.h"

namespace dryfit::device {
namespace {

/// The argument, with the batch dimensions of both operands.
at::Tensor broadcast_rows(const Call& call, std::string_view key, std::string_view other) {
  const at::Tensor rows = call.tensor(key);
  const auto batch_of = [](const at::Tensor& tensor) { return tensor.sizes().slice(0, tensor.dim() - 2); };
  at::DimVector sizes = at::infer_size_dimvector(batch_of(rows), batch_of(call.tensor(other)));
  sizes.append({rows.size(-2), rows.size(-1)});
  return rows.expand(sizes).contiguous();
}

void gradient_through_buffer(Call& call, const at::Tensor& rows, std::int64_t partners) {
  call.output(rows.sizes(), rows.scalar_type());
  const std::int64_t buffer_bytes = partners * static_cast<std::int64_t>(rows.nbytes());
  call.scratch(buffer_bytes);
  call.work().bytes_moved = 2 * static_cast<double>(buffer_bytes);
}

void cross_distances(Call& call) {
  call.infer();
  const at::Tensor left = broadcast_rows(call, "x1", "x2");
  const at::Tensor right = broadcast_rows(call, "x2", "x1");
}

void cross_distances_backward(Call& call) {
  const at::Tensor left = broadcast_rows(call, "x1", "x2");
  const at::Tensor right = broadcast_rows(call, "x2", "x1");
  call.contiguous("grad|grad_output");
  call.contiguous("cdist");
  gradient_through_buffer(call, left, right.size(-2));
}

void pair_distances_backward(Call& call) {
  const at::Tensor rows = call.tensor("self");
  gradient_through_buffer(call, rows, rows.size(0) - 1);
}

}  // namespace

void add_distance_rules(RuleTable& table) {
  constexpr KernelKind kKind = KernelKind::reduction;
  table.add({"_cdist_forward"}, {.run = cross_distances, .kind = kKind});
  table.add({"_cdist_backward"}, {.run = cross_distances_backward, .kind = kKind});
  table.add({"_pdist_backward"}, {.run = pair_distances_backward, .kind = kKind});
}

}  // namespace dryfit::device
