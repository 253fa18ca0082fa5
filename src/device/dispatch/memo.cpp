#include <ATen/Context.h>

#include "device/dispatch/interception.h"

namespace dryfit::device {
namespace {

class Key {
 public:
  Key(std::string& bytes, bool ignores_scalar_values) : bytes_(bytes), ignores_scalar_values_(ignores_scalar_values) {
    bytes_.clear();
  }

  template <typename Plain>
  void add_plain(const Plain& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void add(const c10::IValue& value) {
    if (value.isTensor()) {
      add_tensor(value.toTensor());
    } else if (value.isInt()) {
      bytes_ += 'i';
      add_plain(value.toInt());
    } else if (value.isDouble()) {
      bytes_ += 'd';
      if (!ignores_scalar_values_) add_plain(value.toDouble());
    } else if (value.isBool()) {
      bytes_ += value.toBool() ? '1' : '0';
    } else if (value.isList()) {
      bytes_ += '[';
      for (const c10::IValue& element : value.toListRef()) add(element);
      bytes_ += ']';
    } else if (value.isString()) {
      bytes_.append(value.toStringView()) += '\0';
    } else {
      bytes_ += value.isNone() ? "-" : value.tagKind();
    }
  }

 private:
  void add_tensor(const at::Tensor& tensor) {
    if (!tensor.defined()) {
      bytes_ += 'u';
      return;
    }
    const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    bytes_ += is_number ? 'n' : static_cast<char>('A' + static_cast<int>(tensor.is_cpu()));
    bytes_ += static_cast<char>(tensor.scalar_type());
    bytes_ += static_cast<char>(tensor.dim());
    for (const c10::IntArrayRef list : {tensor.sizes(), tensor.strides()}) {
      bytes_.append(reinterpret_cast<const char*>(list.data()), list.size() * sizeof(std::int64_t));
    }
  }

  std::string& bytes_;
  bool ignores_scalar_values_;
};

}  // namespace

Memo& Interception::memo_of(const Invocation& invocation, bool with_results) {
  thread_local std::string bytes;
  Key key(bytes, invocation.operation.ignores_scalar_values);
  key.add_plain(reinterpret_cast<std::uintptr_t>(&invocation.operation));
  key.add_plain(c10::get_default_dtype_as_scalartype());
  for (const c10::IValue& argument : invocation.arguments) key.add(argument);
  if (with_results) {
    bytes += '>';
    for (const c10::IValue& result : invocation.results) key.add(result);
  }
  return memos_[bytes];
}

}  // namespace dryfit::device
