// Which code serves each operation on a sparse tensor.

#include "device/rules/sparse.h"

#include "device/dispatch/execute.h"
#include "device/session.h"

namespace dryfit::device {
namespace {

// For these, and for the pointwise ones without a rule, the CPU and CUDA share one function, which touches no data.
bool only_calls_other_operations(const c10::OperatorHandle& handle) {
  constexpr std::string_view kNames =
      " _coalesced _conj_physical _dimI _dimV _indices _nnz _sparse_broadcast_to _sparse_coo_tensor_with_dims"
      " _sparse_coo_tensor_with_dims_and_tensors _sparse_mask_projection _to_dense _to_sparse _to_sparse_bsc"
      " _to_sparse_bsr _to_sparse_csc _to_sparse_csr _values abs addmm any cat ccol_indices clone col_indices copy"
      " copy_sparse_to_sparse crow_indices dense_dim empty empty_like fill floor_divide indices is_coalesced isinf"
      " linalg_vector_norm mm mv narrow_copy native_norm norm normal permute resize resize_as_sparse row_indices"
      " select select_copy sparse_dim sparse_mask sparse_resize sparse_resize_and_clear sum threshold_backward"
      " unsqueeze values view_as_complex view_as_real zero zeros ";
  constexpr std::string_view kAten = "aten::";
  const std::string name = family_name(handle.operator_name());
  return name.starts_with(kAten) && (handle.hasTag(at::Tag::pointwise) ||
                                     kNames.find(" " + name.substr(kAten.size()) + " ") != std::string_view::npos);
}

const RuleTable& rules_for(const LayoutKeys& layout) {
  static const auto* const tables = [] {
    auto* built = new std::array<RuleTable, 2>();
    for (const auto add : {add_sparse_entry_rules, add_sparse_pattern_rules, add_sparse_product_rules})
      add(built->front(), built->back());
    return built;
  }();
  return layout.on_gpu == c10::DispatchKey::SparseCUDA ? tables->front() : tables->back();
}

void refuse(Call& call) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "The virtual GPU has no rule for ", call.name(),
                              " on a sparse tensor. Give it tensor.to_dense(), which takes more memory.");
}

Rule sparse_rule(const c10::OperatorHandle& handle, const LayoutKeys& layout) {
  if (const Rule* own = rules_for(layout).find(handle.operator_name())) {
    return {.run = [run = own->run](Call& call) {
      run(call);
      call.decomposed();  // Such a rule records its own kernels, on the tensors' parts.
    }};
  }
  if (!handle.hasKernelForDispatchKey(layout.on_host) || !only_calls_other_operations(handle)) return {.run = refuse};
  return {.run = [key = layout.on_host](Call& call) { decompose(call, key); }, .mixes_devices = true};
}

class SparseKernel final : public c10::OperatorKernel {
 public:
  explicit SparseKernel(const LayoutKeys& layout) : layout_(layout) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet /*keys*/, torch::jit::Stack* stack) {
    const DeviceLock lock;
    if (!operation_) operation_.emplace(handle, sparse_rule(handle, layout_), /*is_own_rule=*/true);
    execute(*operation_, *stack);
  }

 private:
  LayoutKeys layout_;
  std::optional<Operation> operation_;  // Made at the first call, since few programs have sparse tensors.
};

}  // namespace

c10::KernelFunction sparse_kernel(const LayoutKeys& layout) {
  return c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<SparseKernel>(layout));
}

void launch(const Kernel& kernel) {
  if (!Unrecorded::active()) streams().run(signature_of(kernel), Streams::current());
}

}  // namespace dryfit::device
