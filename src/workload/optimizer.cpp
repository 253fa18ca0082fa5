#include "workload/optimizer.h"

#include <ATen/ATen.h>

#include <cmath>
#include <map>
#include <span>

#include "dryfit/error.h"
#include "dryfit/virtual_gpu.h"

namespace dryfit {
namespace {

using Form = OptimizerChoice::Form;
using Rule = OptimizerChoice::Rule;
using Slot = Optimizer::Slot;
using Tensors = std::vector<at::Tensor>;

constexpr double kRate = 1e-3;
constexpr double kMomentum = 0.9;
constexpr double kAdamSquareDecay = 0.999;
constexpr double kRmsSquareDecay = 0.99;
constexpr double kWeightDecay = 1e-2;
constexpr double kEpsilon = 1e-8;
constexpr double kAdagradEpsilon = 1e-10;

bool is_adam(Rule rule) { return rule == Rule::adam || rule == Rule::adamw; }
double step_size(const Slot& slot) { return kRate / (1 - std::pow(kMomentum, slot.updates)); }
double square_correction(const Slot& slot) { return std::sqrt(1 - std::pow(kAdamSquareDecay, slot.updates)); }

/// Slots of one dtype, which one kernel can update together.
struct Group {
  void add(Slot& slot) {
    slots.push_back(&slot);
    parameters.push_back(local_part(slot.parameter.tensor));
    gradients.push_back(local_part(slot.parameter.tensor.grad()));
    if (slot.first.defined()) firsts.push_back(slot.first);
    if (slot.second.defined()) seconds.push_back(slot.second);
    if (slot.step.defined()) steps.push_back(slot.step);
  }

  [[nodiscard]] std::vector<c10::Scalar> each(double (*figure)(const Slot&), double sign = 1) const {
    std::vector<c10::Scalar> figures;
    figures.reserve(slots.size());
    for (const Slot* slot : slots) figures.emplace_back(sign * figure(*slot));
    return figures;
  }

  std::vector<Slot*> slots;
  Tensors parameters, gradients, firsts, seconds, steps;
};

/// A Python variable that holds a tuple of tensors: the old value lives until the new one exists, then goes last first.
class Temporaries {
 public:
  Temporaries() = default;
  Temporaries(const Temporaries&) = delete;
  Temporaries& operator=(const Temporaries&) = delete;
  ~Temporaries() { assign({}); }

  const Tensors& assign(Tensors tensors) {
    while (!held_.empty()) held_.pop_back();
    return held_ = std::move(tensors);
  }

 private:
  Tensors held_;
};

// `held` is the previous parameter's denominator, which Python's loop keeps until it has the next.
void update_one(Rule rule, Slot& slot, at::Tensor& held) {
  const at::Tensor parameter = local_part(slot.parameter.tensor);
  const at::Tensor gradient = local_part(slot.parameter.tensor.grad());
  if (is_adam(rule)) {
    if (rule == Rule::adamw) parameter.mul_(1 - (kRate * kWeightDecay));
    slot.first.lerp_(gradient, 1 - kMomentum);
    slot.second.mul_(kAdamSquareDecay).addcmul_(gradient, gradient, 1 - kAdamSquareDecay);
    held = (slot.second.sqrt() / square_correction(slot)).add_(kEpsilon);
    parameter.addcdiv_(slot.first, held, -step_size(slot));
  } else if (rule == Rule::rmsprop || rule == Rule::adagrad) {
    if (rule == Rule::rmsprop) slot.second.mul_(kRmsSquareDecay);
    slot.second.addcmul_(gradient, gradient, rule == Rule::rmsprop ? 1 - kRmsSquareDecay : 1);
    held = slot.second.sqrt().add_(rule == Rule::rmsprop ? kEpsilon : kAdagradEpsilon);
    parameter.addcdiv_(gradient, held, -kRate);
  } else if (rule == Rule::sgd_momentum) {
    slot.first = slot.first.defined() ? slot.first.mul_(kMomentum).add_(gradient) : gradient.clone();
    parameter.add_(slot.first, -kRate);
  } else {
    parameter.add_(gradient, -kRate);
  }
}

at::Tensor with_values(const at::Tensor& sparse, const at::Tensor& values) {
  return at::_sparse_coo_tensor_unsafe(sparse._indices(), values, sparse.sizes(), sparse.options());
}

void update_sparse_adam(Slot& slot) {
  const at::Tensor gradient = slot.parameter.tensor.grad().coalesce();
  const at::Tensor old_first = slot.first.sparse_mask(gradient)._values();
  const at::Tensor first = gradient._values().sub(old_first).mul_(1 - kMomentum);
  slot.first.add_(with_values(gradient, first));
  const at::Tensor old_second = slot.second.sparse_mask(gradient)._values();
  const at::Tensor second = gradient._values().pow(2).sub_(old_second).mul_(1 - kAdamSquareDecay);
  slot.second.add_(with_values(gradient, second));
  first.add_(old_first).div_(second.add_(old_second).sqrt_().add_(kEpsilon));
  slot.parameter.tensor.add_(with_values(gradient, first * (-step_size(slot) * square_correction(slot))));
}

void update_sparse_adagrad(Slot& slot) {
  const at::Tensor gradient = slot.parameter.tensor.grad().coalesce();
  slot.second.add_(with_values(gradient, gradient._values().pow(2)));
  const at::Tensor roots = slot.second.sparse_mask(gradient);
  roots._values().sqrt_().add_(kAdagradEpsilon);
  slot.parameter.tensor.add_(with_values(gradient, gradient._values() / roots._values()), -kRate);
}

void update_momentum(Group& group) {
  if (group.firsts.size() == group.slots.size()) {
    at::_foreach_mul_(group.firsts, kMomentum);
    at::_foreach_add_(group.firsts, group.gradients);
    return;
  }
  group.firsts.clear();
  for (Slot* slot : group.slots) {
    const at::Tensor gradient = local_part(slot->parameter.tensor.grad());
    slot->first = slot->first.defined() ? slot->first.mul_(kMomentum).add_(gradient) : gradient.clone();
    group.firsts.push_back(slot->first);
  }
}

void update_foreach(Rule rule, Group& group, Temporaries& denominators, Temporaries& numerators) {
  if (is_adam(rule)) {
    if (rule == Rule::adamw) at::_foreach_mul_(group.parameters, 1 - (kRate * kWeightDecay));
    at::_foreach_lerp_(group.firsts, group.gradients, 1 - kMomentum);
    at::_foreach_mul_(group.seconds, kAdamSquareDecay);
    at::_foreach_addcmul_(group.seconds, group.gradients, group.gradients, 1 - kAdamSquareDecay);
    const Tensors& roots = denominators.assign(at::_foreach_sqrt(group.seconds));
    at::_foreach_div_(roots, group.each(square_correction));
    at::_foreach_add_(roots, kEpsilon);
    at::_foreach_addcdiv_(group.parameters, group.firsts, roots, group.each(step_size, -1));
  } else if (rule == Rule::rmsprop) {
    at::_foreach_mul_(group.seconds, kRmsSquareDecay);
    at::_foreach_addcmul_(group.seconds, group.gradients, group.gradients, 1 - kRmsSquareDecay);
    const Tensors& roots = denominators.assign(at::_foreach_sqrt(group.seconds));
    at::_foreach_add_(roots, kEpsilon);
    at::_foreach_addcdiv_(group.parameters, group.gradients, roots, -kRate);
  } else if (rule == Rule::adagrad) {
    at::_foreach_addcmul_(group.seconds, group.gradients, group.gradients, 1);
    const Tensors& roots = denominators.assign(at::_foreach_sqrt(group.seconds));
    at::_foreach_add_(roots, kAdagradEpsilon);
    at::_foreach_addcdiv_(group.parameters, numerators.assign(at::_foreach_mul(group.gradients, -kRate)), roots);
  } else {
    if (rule == Rule::sgd_momentum) update_momentum(group);
    at::_foreach_add_(group.parameters, rule == Rule::sgd_momentum ? group.firsts : group.gradients, -kRate);
  }
}

void update_fused(Rule rule, const Group& group) {
  if (!is_adam(rule)) {
    at::_fused_sgd_(group.parameters, group.gradients, group.firsts, 0, rule == Rule::sgd_momentum ? kMomentum : 0,
                    kRate, 0,
                    /*nesterov=*/false, /*maximize=*/false, /*is_first_step=*/group.slots[0]->updates == 1);
    return;
  }
  at::_foreach_add_(group.steps, 1);
  if (rule == Rule::adamw) {
    at::_fused_adamw_(group.parameters, group.gradients, group.firsts, group.seconds, {}, group.steps, kRate, kMomentum,
                      kAdamSquareDecay, kWeightDecay, kEpsilon, /*amsgrad=*/false, /*maximize=*/false);
  } else {
    at::_fused_adam_(group.parameters, group.gradients, group.firsts, group.seconds, {}, group.steps, kRate, kMomentum,
                     kAdamSquareDecay, 0, kEpsilon, /*amsgrad=*/false, /*maximize=*/false);
  }
}

}  // namespace

Optimizer::Optimizer(const OptimizerChoice& choice, const std::vector<NamedTensor>& parameters) : choice_(choice) {
  for (const NamedTensor& parameter : parameters) {
    if (choice_.rule == Rule::none || !parameter.tensor.requires_grad()) continue;
    if (choice_.form == Form::usual) choice_.form = parameter.tensor.is_cpu() ? Form::looped : Form::foreach;
    slots_.push_back({parameter});
    if (choice_.rule == Rule::adagrad) make_state(slots_.back());  // The only one that does not wait for a gradient.
  }
}

Optimizer::Optimizer(const Options& options, const Model& model, const std::vector<NamedTensor>& parameters)
    : Optimizer(parse_optimizer(options.inference ? "none" : options.optimizer), parameters) {
  if (!slots_.empty()) library_ = make_library_optimizer(options, model);
}

void Optimizer::update() { library_ ? library_->update() : update(0, slots_.size()); }

void Optimizer::update(std::size_t slot) {
  library_ ? library_->update(slots_.at(slot).parameter.tensor) : update(slot, slot + 1);
}

std::vector<at::Tensor> Optimizer::state_of(const Slot& slot) const {
  return library_ ? library_->state_of(slot.parameter.tensor) : Tensors{slot.first, slot.second, slot.step};
}

void Optimizer::make_state(Slot& slot) const {
  const at::Tensor parameter = local_part(slot.parameter.tensor);
  const bool is_sgd = choice_.rule == Rule::sgd || choice_.rule == Rule::sgd_momentum;
  if (is_adam(choice_.rule) && is_fused()) slot.step = at::zeros({}, parameter.options().dtype(at::kFloat));
  if (is_adam(choice_.rule) || (choice_.rule == Rule::sgd_momentum && is_fused()))
    slot.first = at::zeros_like(parameter);
  if (!is_sgd && !slot.second.defined()) slot.second = at::zeros_like(parameter);
}

void Optimizer::update_sparse(Slot& slot) const {
  if (is_adam(choice_.rule)) {
    if (VirtualGpu* gpu = VirtualGpu::current())
      gpu->assume_throughout("Parameters with sparse gradients are updated by SparseAdam, since Adam refuses them.");
    update_sparse_adam(slot);
  } else if (choice_.rule == Rule::rmsprop || is_fused()) {
    throw UsageError(slot.parameter.name +
                     " has a sparse gradient, which torch's RMSprop and fused SGD refuse. Use --optimizer sgd, "
                     "sgd-momentum, adagrad or adam.");
  } else if (choice_.rule == Rule::adagrad) {
    update_sparse_adagrad(slot);
  } else {
    at::Tensor unused;
    update_one(choice_.rule, slot, unused);
  }
}

void Optimizer::update(std::size_t begin, std::size_t end) {
  const at::NoGradGuard no_gradients;
  std::map<c10::ScalarType, Group> groups;
  for (Slot& slot : std::span(slots_).subspan(begin, end - begin)) {
    if (!slot.parameter.tensor.grad().defined()) continue;
    if (slot.updates++ == 0) make_state(slot);
    if (slot.parameter.tensor.grad().is_sparse()) {
      update_sparse(slot);
      continue;
    }
    groups[slot.parameter.tensor.scalar_type()].add(slot);
  }
  at::Tensor held;
  Temporaries numerators;
  Temporaries denominators;
  for (auto& [dtype, group] : groups) {
    if (choice_.form == Form::foreach) update_foreach(choice_.rule, group, denominators, numerators);
    if (choice_.form == Form::fused) update_fused(choice_.rule, group);
    if (choice_.form != Form::looped) continue;
    for (Slot* slot : group.slots) update_one(choice_.rule, *slot, held);
  }
}

}  // namespace dryfit
