#include "dryfit/checkpoint.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>

#include "dryfit/frontend.h"
#include "workload/autocast.h"
#include "workload/random_state.h"

namespace dryfit {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

thread_local BlockPolicy* policy_of_thread = nullptr;

/// What the second run must share with the first.
struct Rerun final : torch::CustomClassHolder {
  TensorFunction function;
  Index module = kNone;
  std::optional<c10::ScalarType> autocast;
  at::Tensor random_state;

  [[nodiscard]] at::Tensor operator()(const at::Tensor& input) const {
    const KeepRandomState keep(input.device());
    KeepRandomState::set(input.device(), random_state);
    const at::AutoGradMode with_gradients(true);
    const Autocast cast(input.device().type(), autocast);
    if (module != kNone) enter_module(module);
    const auto leave = c10::make_scope_exit([this] {
      if (module != kNone) leave_module(std::nullopt);
    });
    return function(input);
  }
};

struct Checkpoint : torch::autograd::Function<Checkpoint> {
  // The anchor needs a gradient, so that backward comes here for the block's parameters even if the input needs none.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const at::Tensor& /*anchor*/,
                            const TensorFunction* function) {
    auto rerun = c10::make_intrusive<Rerun>();
    rerun->function = *function;
    rerun->module = current_module();
    rerun->autocast = Autocast::current_dtype(input.device().type());
    rerun->random_state = KeepRandomState::current(input.device());
    context->saved_data["rerun"] = c10::IValue::make_capsule(rerun);
    context->save_for_backward({input});
    return (*function)(input);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "dryfit::checkpoint has no double backward. Run the block without it.");
    const at::Tensor saved = context->get_saved_variables()[0];
    const at::Tensor input = saved.detach().requires_grad_(saved.requires_grad());
    const at::Tensor output = static_cast<const Rerun&>(*context->saved_data["rerun"].toCapsule())(input);
    if (output.requires_grad()) output.backward(gradients[0]);
    return {input.grad(), {}, {}};
  }
};

}  // namespace

at::Tensor checkpoint(const TensorFunction& function, const at::Tensor& input) {
  if (!at::GradMode::is_enabled()) return function(input);
  return Checkpoint::apply(input, at::empty({0}).requires_grad_(), &function);
}

BlockPolicy::BlockPolicy(std::int64_t checkpointed)
    : outer_(std::exchange(policy_of_thread, this)), checkpointed_(checkpointed) {}
BlockPolicy::~BlockPolicy() { policy_of_thread = outer_; }

at::Tensor BlockPolicy::run_block(const TensorFunction& function, const at::Tensor& input) {
  if (policy_of_thread == nullptr) return function(input);
  return policy_of_thread->blocks_run_++ < policy_of_thread->checkpointed_ ? checkpoint(function, input)
                                                                           : function(input);
}

}  // namespace dryfit
