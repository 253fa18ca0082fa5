// Loss functions.

#include "compat/behaviour.h"
#include "device/rules/rules.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

void check_targets(const at::Tensor& target) {
  TORCH_CHECK(target.scalar_type() == at::kLong || target.scalar_type() == at::kByte,
              "expected scalar type Long but found ", target.scalar_type());
}

void class_loss(Call& call) {
  call.infer();
  check_targets(call.tensor("target"));
  const at::Tensor input = call.tensor("self").contiguous();
  call.work().bytes_moved =
      elements(call.tensor("target")) * 64;  // One element per row, each in a cache line of its own.
}

void class_loss_backward(Call& call) {
  call.infer();
  call.work().bytes_moved = static_cast<double>(call.result_tensor(0).nbytes());
  call.work().launches = 2;
}

void pixel_loss(Call& call) {
  const at::Tensor input = call.tensor("self");
  const at::Tensor target = call.tensor("target");
  TORCH_CHECK(input.dim() == 4 && target.dim() == 3 && input.size(0) == target.size(0) &&
                  input.sizes().slice(2) == target.sizes().slice(1),
              "input and target batch or spatial sizes don't match: target ", target.sizes(), ", input ",
              input.sizes());
  check_targets(target);
  call.output(call.integer("reduction") == at::Reduction::None ? target.sizes() : c10::IntArrayRef(),
              input.scalar_type());
  call.output({}, input.scalar_type());
  if (call.integer("reduction") != at::Reduction::None) call.contiguous("self");
}

void pixel_loss_backward(Call& call) { call.output(call.tensor("self").sizes(), call.tensor("self").scalar_type()); }

void connectionist_loss(Call& call) {
  const at::Tensor scores = call.tensor("log_probs");
  const at::Tensor targets = call.tensor("targets");
  std::int64_t longest = targets.size(-1);
  if (call.argument("target_lengths").isIntList() && !call.integers("target_lengths").empty()) {
    longest = std::ranges::max(call.integers("target_lengths"));
  } else if (has_usable_values(call.tensor("target_lengths"))) {
    longest = call.tensor("target_lengths").max().item<std::int64_t>();
  }
  call.output({scores.size(1)}, scores.scalar_type());
  call.output({scores.size(1), scores.size(0), (2 * longest) + 1}, scores.scalar_type());
}

void connectionist_loss_backward(Call& call) {
  call.scratch(static_cast<std::int64_t>(call.tensor("log_alpha").nbytes()));
  call.output(call.tensor("log_probs").sizes(), call.tensor("log_probs").scalar_type());
}

at::DimVector broadcast_sizes(const Call& call) {
  return at::infer_size_dimvector(call.tensor("self").sizes(), call.tensor("target").sizes());
}

/// The kernel writes every element's loss, then reduces. With `keeps_storage`, the result stays in that large storage.
Rule elementwise_loss(bool keeps_storage, bool has_temporary) {
  const auto run = [=](Call& call) {
    const at::DimVector sizes = broadcast_sizes(call);
    const c10::ScalarType dtype = at::result_type(call.tensor("self"), call.tensor("target"));
    TORCH_CHECK(c10::isFloatingType(dtype), "\"", call.name(), "_cuda\" not implemented for '", dtype, "'");
    const bool reduces = call.integer("reduction") != at::Reduction::None;
    const at::Tensor result = call.output(reduces && !keeps_storage ? at::DimVector() : sizes, dtype);
    if (!reduces) return;
    if (has_temporary) call.scratch(c10::multiply_integers(sizes) * result.element_size());
    resize_tensor(result, {});
    call.work().launches = 2;
  };
  return {.run = run};
}

void elementwise_loss_backward(Call& call) {
  const at::Tensor input = call.tensor("self");
  call.output(at::infer_size_dimvector(input.sizes(), call.tensor("target").sizes()), input.scalar_type());
}

}  // namespace

void add_loss_rules(RuleTable& table) {
  table.add({"nll_loss_forward"}, {.run = class_loss, .kind = KernelKind::reduction});
  // cuDNN takes only a narrow case of CTC, and torch's own kernel needs about as much.
  table.add({"_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"}, {.run =
                                                                  [](Call& call) {
                                                                    call.result(false);
                                                                    call.decomposed();
                                                                  },
                                                              .mixes_devices = true});
  table.add({"_ctc_loss"}, {.run = connectionist_loss, .mixes_devices = true});
  table.add({"_ctc_loss_backward"}, {.run = connectionist_loss_backward, .mixes_devices = true});
  // It clears the gradient and sets one element a row, so it works out no address for the others.
  table.add({"nll_loss_backward"}, {.run = class_loss_backward, .kind = KernelKind::reduction});
  table.add({"nll_loss2d_forward"}, {.run = pixel_loss, .kind = KernelKind::reduction});
  table.add({"nll_loss2d_backward"}, {.run = pixel_loss_backward});
  table.add({"mse_loss", "smooth_l1_loss"},
            elementwise_loss(!compat::kReducedLossFreesElements, /*has_temporary=*/true));
  table.add({"binary_cross_entropy"}, elementwise_loss(/*keeps_storage=*/true, /*has_temporary=*/false));
  table.add({"huber_loss"}, elementwise_loss(/*keeps_storage=*/false, /*has_temporary=*/true));
  table.add({"mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward", "binary_cross_entropy_backward"},
            {.run = elementwise_loss_backward});
}

}  // namespace dryfit::device
