#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <concepts>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dryfit/gpu.h"
#include "dryfit/recording.h"

namespace dryfit {

namespace device {
struct Invocation;
}

enum class Blas : std::uint8_t { cublas, cublas_lt };

/// The size of the library's workspace on the open virtual GPU.
std::int64_t workspace_bytes(Blas library);

/// One call of an operation on the virtual GPU, as its rule sees it.
///
/// A rule does what the host side of the CUDA kernel does: it checks the arguments and takes memory, in the same
/// order. Tensors that it makes with ordinary ATen calls are temporaries, and live as long as it holds them.
class Call {
 public:
  explicit Call(device::Invocation& invocation) : invocation_(invocation) {}

  [[nodiscard]] const Gpu& gpu() const;
  /// Without namespace or overload: "add_" for aten::add_.Tensor.
  [[nodiscard]] const std::string& name() const;

  /// All of them, in the schema's order.
  [[nodiscard]] c10::ArrayRef<c10::IValue> arguments() const;
  /// `key` is the argument's name in the operation's schema. For a rule that serves several operations, "self|input"
  /// picks the first of those names that the schema has.
  [[nodiscard]] const c10::IValue& argument(std::string_view key) const;
  /// The argument that the schema calls `name`; None where it has none.
  [[nodiscard]] const c10::IValue& named(std::string_view name) const;
  /// Undefined for None.
  [[nodiscard]] at::Tensor tensor(std::string_view key) const;
  [[nodiscard]] std::vector<at::Tensor> tensors(std::string_view key) const;
  [[nodiscard]] std::int64_t integer(std::string_view key) const { return argument(key).toInt(); }
  [[nodiscard]] std::vector<std::int64_t> integers(std::string_view key) const;
  [[nodiscard]] bool flag(std::string_view key) const { return argument(key).toBool(); }
  /// An element of a list of flags, such as a backward operation's `output_mask`.
  [[nodiscard]] bool flag(std::string_view key, std::size_t element) const;

  void replace(std::string_view key, c10::IValue value);
  /// The argument, copied first if it is not laid out in `format`. The copy lives until the call ends.
  at::Tensor contiguous(std::string_view key, c10::MemoryFormat format = c10::MemoryFormat::Contiguous);

  /// Makes the next result. In an in-place or out= form that is the caller's tensor, checked or resized.
  at::Tensor output(c10::IntArrayRef sizes, c10::ScalarType dtype,
                    c10::MemoryFormat format = c10::MemoryFormat::Contiguous);
  at::Tensor output(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype);
  /// Shaped and laid out like `model`. If that is undefined, or the result is not `wanted`, the result is undefined.
  at::Tensor output_like(const at::Tensor& model, bool wanted = true);
  /// Adds a result that the rule made itself.
  void result(c10::IValue value);
  /// Replaces the results, for a kernel that makes them in another order than it returns them.
  void returns(std::vector<c10::IValue> values);
  [[nodiscard]] at::Tensor result_tensor(std::size_t index) const;

  /// Makes all the results, from torch's own shape function for the operation. Memoised.
  void infer();
  /// The same from `shapes`, whose tensors cost nothing and only serve as models.
  void infer(const std::function<std::vector<c10::IValue>()>& shapes);

  /// Takes memory until the call ends.
  void scratch(std::int64_t bytes);
  /// Takes the library's workspace as this torch does: for the product alone, or once for each stream in forward and
  /// again in backward.
  void use_cublas(Blas library = Blas::cublas) const;

  /// What the kernel does. Whatever the rule leaves out is filled in afterwards, as for a Kernel.
  Work& work();
  void assume(std::string_view text);

  /// Reading the results gives this value, unless real inputs decide it.
  void guess(double value);
  /// Results whose values matter to later shapes hold these, unless real inputs decide them.
  void typical(std::size_t result, const std::function<at::Tensor()>& values);
  /// The rule has dealt with the results' values itself.
  void keep_values();
  /// The rule ran other operations that do the work, so this one is not recorded.
  void decomposed();

  /// For dryfit's own rules. It is not part of the API.
  [[nodiscard]] device::Invocation& invocation() const { return invocation_; }

 private:
  [[nodiscard]] std::size_t position_of(std::string_view key) const;

  device::Invocation& invocation_;
};

struct Rule {
  std::function<void(Call&)> run = [](Call& call) { call.infer(); };
  KernelKind kind = KernelKind::elementwise;
  bool mixes_devices = false;       ///< Host tensors with dimensions are allowed beside the GPU's.
  bool overwrites = false;          ///< In place, it does not read the tensor that it writes.
  bool replaces_composite = false;  ///< CUDA has its own kernel where other devices decompose the operation.
  KernelForm form = KernelForm::usual;
  bool checked = false;  ///< See Work::checked.
};

/// Sets the rule of "namespace::name", for all its overloads and its in-place form, or of "namespace::name.overload".
/// It replaces any earlier rule, and holds for every virtual GPU opened afterwards or open now.
void register_rule(std::string_view operation, const Rule& rule);

/// The operations that have a rule, named as for `register_rule`.
std::vector<std::string> rule_names();

}  // namespace dryfit
