#include "device/values/recipe.h"

#include <ATen/ATen.h>

#include <atomic>
#include <unordered_set>

#include "device/dispatch/shapes.h"
#include "device/session.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

// Each step counts for at least this much, which bounds a recipe's length.
constexpr double kStepCost = 64 << 10;
constexpr double kFlopsPerByte = 4;
constexpr double kSortingPasses = 16;
// Copies of the host's data are kept up to this total. Beyond it only small ones are, such as a batch's labels.
constexpr std::int64_t kMostCopiedBytes = kGiB;
constexpr std::int64_t kAlwaysCopiedBytes = kMiB;

std::atomic<std::int64_t> copied_bytes = 0;

c10::Storage zeroed_storage(std::int64_t bytes) { return at::zeros({bytes}, at::kByte).storage(); }

}  // namespace

bool is_weight(const at::Tensor& tensor) {
  if (tensor.requires_grad()) return true;
  if (const VirtualStorage* storage = storage_of(tensor)) return storage->is_weight;
  return tensor.dim() > 0 && frontend() != nullptr && frontend()->is_parameter(tensor);
}

/// Where a tensor lies in its storage.
struct Placement {
  explicit Placement(const at::Tensor& tensor)
      : sizes(tensor.sizes()),
        strides(tensor.strides()),
        offset(tensor.storage_offset()),
        dtype(tensor.scalar_type()),
        storage_bytes(tensor.has_storage() ? static_cast<std::int64_t>(tensor.storage().nbytes()) : 0) {}

  [[nodiscard]] at::Tensor in(const c10::Storage& storage) const {
    return at::empty({0}, dtype).set_(storage, offset, sizes, strides);
  }

  at::DimVector sizes;
  at::DimVector strides;
  std::int64_t offset;
  c10::ScalarType dtype;
  std::int64_t storage_bytes;
};

class Recipe {
 public:
  /// An ingredient as it was. It is `on_host`, or an output of `source`, or in `values`; with none of them, all zeros.
  struct Input {
    Placement placement;
    at::Tensor on_host;
    std::shared_ptr<Recipe> source;
    std::size_t source_output = 0;
    c10::Storage values;
    std::optional<std::size_t> output;  ///< If it is written.
  };

  Recipe() = default;
  Recipe(const Recipe&) = delete;
  Recipe& operator=(const Recipe&) = delete;
  ~Recipe() { drop_inputs(); }

  /// Its sources must have run.
  void run() {
    try {
      outputs = compute();
    } catch (const std::exception&) {
      outputs.clear();  // The CPU lacks this dtype, or a source failed.
    }
    step = nullptr;
    chain_cost = 0;
    drop_inputs();
  }

  HostStep step;  ///< Null once it has run.
  std::vector<Input> inputs;
  std::vector<std::optional<Placement>> results;
  std::size_t written_storages = 0;
  std::vector<c10::Storage> outputs;  ///< The written storages, then the results'. Empty until it has run well.
  double cost = 0;
  double chain_cost = 0;  ///< With that of its costliest line of sources.
  std::int64_t own_copied_bytes = 0;

 private:
  static c10::Storage storage_for(Input& input) {
    c10::Storage values = std::move(input.values);
    if (const std::shared_ptr<Recipe> source = std::move(input.source))
      values = source->outputs.at(input.source_output);
    if (!values) return zeroed_storage(input.placement.storage_bytes);
    if (!input.output || values.use_count() == 1) return values;
    return at::empty({0}, at::kByte).set_(values).clone().storage();  // Others still need what it was.
  }

  std::vector<c10::Storage> compute() {
    std::vector<c10::Storage> made(written_storages);
    std::vector<at::Tensor> tensors;
    for (Input& input : inputs) {
      if (input.output && !made[*input.output]) made[*input.output] = storage_for(input);
      tensors.push_back(input.on_host.defined()
                            ? input.on_host
                            : input.placement.in(input.output ? made[*input.output] : storage_for(input)));
    }
    const std::vector<at::Tensor> values = step(tensors);
    for (std::size_t index = 0; index < results.size(); ++index) {
      const std::optional<Placement>& place = results[index];
      made.push_back(place ? laid_out(values.at(index), *place) : c10::Storage());
    }
    return made;
  }

  static c10::Storage laid_out(const at::Tensor& value, const Placement& place) {
    TORCH_CHECK(value.sizes() == place.sizes);
    if (value.strides() == place.strides && value.storage_offset() == place.offset &&
        value.scalar_type() == place.dtype && std::cmp_equal(value.storage().nbytes(), place.storage_bytes)) {
      return value.storage();
    }
    return place.in(zeroed_storage(place.storage_bytes)).copy_(value).storage();
  }

  // Without recursion, since a loop can make a recipe of thousands of steps.
  void drop_inputs() {
    copied_bytes -= std::exchange(own_copied_bytes, 0);
    for (std::vector<Input> waiting = std::exchange(inputs, {}); !waiting.empty();) {
      const std::shared_ptr<Recipe> source = std::move(waiting.back().source);
      waiting.pop_back();
      if (source.use_count() == 1) std::ranges::move(std::exchange(source->inputs, {}), std::back_inserter(waiting));
    }
  }
};

namespace {

/// Returns false if the step would cost too much.
bool weigh(Recipe& recipe, std::span<const Ingredient> ingredients, std::span<const at::Tensor> results,
           const Work& work) {
  double bytes = 0;
  double sources = 0;
  std::int64_t to_copy = 0;
  const auto add = [&](const at::Tensor& tensor) {
    bytes += static_cast<double>(tensor.numel()) * static_cast<double>(tensor.element_size());
    return storage_of(tensor) == nullptr || storage_of(tensor)->bytes <= kLargestKnownBytes;
  };
  if (!std::ranges::all_of(results, add)) return false;
  for (const Ingredient& ingredient : ingredients) {
    if (!add(ingredient.tensor) || is_weight(ingredient.tensor)) return false;
    if (const VirtualStorage* storage = storage_of(ingredient.tensor)) {
      if (ingredient.is_read) sources = std::max(sources, storage->recipe ? storage->recipe->chain_cost : 0);
    } else {
      to_copy += static_cast<std::int64_t>(ingredient.tensor.nbytes());
    }
  }
  recipe.cost = kStepCost + (bytes * (work.kind == KernelKind::sorting ? kSortingPasses : 1)) +
                (std::max(work.flops, 0.0) / kFlopsPerByte);
  recipe.chain_cost = recipe.cost + sources;
  if (recipe.chain_cost > kReadBudget) return false;
  if (to_copy > kAlwaysCopiedBytes && copied_bytes + to_copy > kMostCopiedBytes) return false;
  copied_bytes += recipe.own_copied_bytes = to_copy;
  return true;
}

Recipe::Input input_of(const Ingredient& ingredient) {
  const at::Tensor& tensor = ingredient.tensor;
  Recipe::Input input{.placement = Placement(tensor)};
  const VirtualStorage* storage = storage_of(tensor);
  if (storage == nullptr) {
    const PlainDispatch plain;
    input.on_host = tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
  } else if (ingredient.is_read && tensor.numel() > 0) {
    input.source = storage->recipe;
    input.source_output = storage->recipe_output;
    input.values = storage->values;
  }
  return input;
}

/// The steps that have yet to run, sources first.
std::vector<std::shared_ptr<Recipe>> steps_of(const std::shared_ptr<Recipe>& last) {
  std::vector<std::shared_ptr<Recipe>> order;
  std::unordered_set<const Recipe*> seen;
  std::vector<std::pair<std::shared_ptr<Recipe>, std::size_t>> path = {{last, 0}};
  while (!path.empty()) {
    auto& [recipe, next] = path.back();
    if (next == recipe->inputs.size()) {
      if (recipe->step) order.push_back(recipe);
      path.pop_back();
    } else if (const auto& source = recipe->inputs[next++].source; source && seen.insert(source.get()).second) {
      path.emplace_back(source, 0);
    }
  }
  return order;
}

}  // namespace

bool defer(std::span<const Ingredient> ingredients, std::span<const at::Tensor> results, const Work& work,
           HostStep step) {
  const auto recipe = std::make_shared<Recipe>();
  if (!weigh(*recipe, ingredients, results, work)) return false;
  recipe->step = std::move(step);
  std::vector<VirtualStorage*> outputs;
  for (const Ingredient& ingredient : ingredients) {
    Recipe::Input& input = recipe->inputs.emplace_back(input_of(ingredient));
    VirtualStorage* storage = storage_of(ingredient.tensor);
    if (!ingredient.is_written || storage == nullptr || ingredient.tensor.numel() == 0) continue;
    input.output = std::ranges::find(outputs, storage) - outputs.begin();
    if (input.output == outputs.size()) outputs.push_back(storage);
  }
  recipe->written_storages = outputs.size();
  for (const at::Tensor& result : results) {
    outputs.push_back(result.numel() > 0 ? storage_of(result) : nullptr);
    recipe->results.push_back(outputs.back() != nullptr ? std::optional(Placement(result)) : std::nullopt);
  }
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    if (outputs[index] == nullptr) continue;
    outputs[index]->values = {};
    outputs[index]->recipe = recipe;
    outputs[index]->recipe_output = index;
  }
  return true;
}

bool defer_call(const Invocation& invocation) {
  const Operation& operation = invocation.operation;
  if (!operation.handle.schema().name().starts_with("aten::")) return false;  // Others can be unloaded meanwhile.
  std::vector<Ingredient> ingredients;
  std::vector<at::Tensor> results;
  for (std::size_t index = 0; index < invocation.arguments.size(); ++index) {
    const bool is_written = std::ranges::find(operation.written, index) != operation.written.end();
    for_each_tensor(invocation.arguments[index], [&](const at::Tensor& tensor) {
      const bool is_replaced = operation.only_writes(index) && storage_of(tensor) != nullptr && fills_storage(tensor);
      ingredients.push_back({tensor, is_written, !is_replaced});
    });
  }
  for (const c10::IValue& result : invocation.results) {
    if (operation.destinations.empty())
      for_each_tensor(result, [&](const at::Tensor& each) { results.push_back(each); });
  }
  // The step must not hold the real arguments, which would keep their memory.
  static const auto* const placeholder = new at::Tensor(at::detail::empty_cpu({0}, at::kByte));
  const auto hide = [](const at::Tensor& /*tensor*/) { return *placeholder; };
  std::vector<c10::IValue> arguments = host_arguments(invocation, hide);
  for (c10::IValue& argument : arguments) argument = map_tensors(argument, hide);
  const auto step = [handle = operation.handle, arguments](const std::vector<at::Tensor>& tensors) {
    std::vector<c10::IValue> stack;
    stack.reserve(arguments.size());
    auto next = tensors.begin();
    for (const c10::IValue& argument : arguments)
      stack.push_back(map_tensors(argument, [&](const at::Tensor& /*hidden*/) { return *next++; }));
    handle.callBoxed(stack);
    std::vector<at::Tensor> values;
    for (const c10::IValue& result : stack)
      for_each_tensor(result, [&](const at::Tensor& each) { values.push_back(each); });
    return values;
  };
  return defer(ingredients, results, invocation.work, step);
}

c10::Storage follow_recipe(const VirtualStorage& storage) {
  std::vector<std::shared_ptr<Recipe>> steps = steps_of(storage.recipe);
  double cost = 0;
  for (const auto& step : steps) cost += step->cost;
  if (cost > kReadBudget) return {};
  const PlainDispatch plain;
  // Letting go of each step frees its results after their last use, and lets the next write to them in place.
  for (auto& step : steps) std::exchange(step, nullptr)->run();
  const std::vector<c10::Storage>& outputs = storage.recipe->outputs;
  return outputs.empty() ? c10::Storage() : outputs[storage.recipe_output];
}

}  // namespace dryfit::device
