// Making, resizing and re-pointing tensors. None of these launches a kernel.

#include <ATen/EmptyTensor.h>

#include "device/dispatch/execute.h"
#include "device/rules/rules.h"
#include "device/session.h"

namespace dryfit::device {
namespace {

c10::ScalarType dtype_argument(const Call& call) {
  return call.named("dtype").toOptional<c10::ScalarType>().value_or(c10::get_default_dtype_as_scalartype());
}

c10::MemoryFormat format_argument(const c10::IValue& format) {
  return format.toOptional<c10::MemoryFormat>().value_or(c10::MemoryFormat::Contiguous);
}

// With deterministic algorithms, torch fills what it would leave uninitialised.
void leave_empty(Call& call, const at::Tensor& made) {
  call.decomposed();
  const at::Context& context = at::globalContext();
  if (!context.deterministicAlgorithms() || !context.deterministicFillUninitializedMemory()) return;
  if (made.numel() > 0 && !Unrecorded::active())
    streams().run(signature_of({.name = "fill_", .work = {.checked = true}, .writes = {made}}), Streams::current());
}

void empty(Call& call) {
  TORCH_CHECK(!call.argument("pin_memory").toOptional<bool>().value_or(false), "Only dense CPU tensors can be pinned");
  leave_empty(call, call.output(call.argument("size").toDimVector(), dtype_argument(call),
                                format_argument(call.argument("memory_format"))));
}

void empty_strided(Call& call) {
  leave_empty(call, call.output(call.argument("size").toDimVector(), call.argument("stride").toDimVector(),
                                dtype_argument(call)));
}

void efficient_zeros(Call& call) {
  const Unrecorded takes_no_memory;
  const c10::DispatchKeySet keys({c10::DispatchKey::CUDA, c10::DispatchKey::ZeroTensor});
  call.result(at::Tensor(at::detail::empty_generic(call.integers("size"), &virtual_allocator(), keys,
                                                   dtype_argument(call), std::nullopt)));
  call.decomposed();
}

void resize(Call& call) {
  const at::Tensor self = call.tensor("self");
  resize_tensor(self, call.integers("size"));
  if (!call.argument("memory_format").isNone())
    self.unsafeGetTensorImpl()->empty_tensor_restride(format_argument(call.argument("memory_format")));
  call.decomposed();
}

void point_at(const at::Tensor& self, const c10::Storage& storage, std::int64_t offset, c10::IntArrayRef sizes,
              c10::IntArrayRef strides) {
  TORCH_CHECK(storage.device_type() == c10::kCUDA,
              "Attempted to set the storage of a tensor on device \"cuda:0\" to a "
              "storage on different device \"",
              storage.device(), "\".");
  TORCH_CHECK(offset >= 0, "Tensor: invalid storage offset ", offset);
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  resize_tensor(self, sizes, strides.empty() && !sizes.empty() ? std::nullopt : c10::OptionalIntArrayRef(strides));
  // A checkpoint's tensors are loaded as bytes, and only then given their shapes.
  VirtualStorage* whole = storage_of(self);
  const DeviceLock lock;
  if (whole != nullptr && whole->device != nullptr && self.numel() * self.element_size() == whole->bytes &&
      (whole->tensor == kNone ||
       (self.scalar_type() != at::kByte && recorder().recording().tensors[whole->tensor].dtype == "uint8")))
    whole->device->describe(*whole, self);
}

void set(Call& call) {
  const at::Tensor self = call.tensor("self");
  if (call.arguments().size() == 1) {
    point_at(self, make_tensor({0}, self.scalar_type()).storage(), 0, {0}, {1});
  } else if (call.argument("source").isTensor()) {
    const at::Tensor source = call.tensor("source");
    point_at(self, source.storage(), source.storage_offset(), source.sizes(), source.strides());
  } else if (call.arguments().size() == 2) {
    const c10::Storage storage = call.argument("source").toStorage();
    point_at(self, storage, 0, {static_cast<std::int64_t>(storage.nbytes() / self.itemsize())}, {1});
  } else {
    point_at(self, call.argument("source").toStorage(), call.integer("storage_offset"), call.integers("size"),
             call.integers("stride"));
  }
  call.decomposed();
}

void record_stream(Call& call) {
  virtual_allocator().recordStream(call.tensor("self").storage().data_ptr(), call.argument("s").toStream());
  call.decomposed();
}

}  // namespace

void add_memory_rules(RuleTable& table) {
  table.add({"empty.memory_format"}, {.run = empty});
  table.add({"empty_strided.default"}, {.run = empty_strided});
  table.add({"_efficientzerotensor.default"}, {.run = efficient_zeros});
  table.add({"resize_"}, {.run = resize});
  table.add({"set_"}, {.run = set});
  // All devices share this code, which only calls other operations.
  table.add({"_to_sparse", "_to_sparse_csr", "_to_sparse_csc", "_to_sparse_bsr", "_to_sparse_bsc"},
            {.run = [](Call& call) { decompose(call, c10::DispatchKey::CPU); }});
  table.add({"record_stream"}, {.run = record_stream});
}

}  // namespace dryfit::device
