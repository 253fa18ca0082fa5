#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <initializer_list>
#include <string>
#include <unordered_map>

#include "dryfit/rule.h"
#include "dryfit/units.h"

// The table of what each operation does on a GPU beyond making its results. Sizes and their order follow the host
// code of PyTorch's CUDA kernels; tests/oracle runs that code to check them.
namespace dryfit::device {

class RuleTable {
 public:
  /// Names are those of aten, unless they have a namespace.
  void add(std::initializer_list<std::string_view> names, const Rule& rule);
  void count_all_as_checked();
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] const Rule* find(const c10::OperatorName& name) const;

 private:
  std::unordered_map<std::string, Rule> rules_;
};

void add_attention_rules(RuleTable& table);
void add_collective_rules(RuleTable& table);
void add_convolution_rules(RuleTable& table);
void add_data_dependent_rules(RuleTable& table);
void add_distance_rules(RuleTable& table);
void add_embedding_rules(RuleTable& table);
void add_encoder_rules(RuleTable& table);
void add_indexing_rules(RuleTable& table);
void add_linalg_rules(RuleTable& table);
void add_loss_rules(RuleTable& table);
void add_matmul_rules(RuleTable& table);
void add_memory_rules(RuleTable& table);
void add_multi_tensor_rules(RuleTable& table);
void add_normalization_rules(RuleTable& table);
void add_point_to_point_rules(RuleTable& table);
void add_pointwise_rules(RuleTable& table);
void add_recurrent_rules(RuleTable& table);
void add_reduction_rules(RuleTable& table);
void add_sorting_rules(RuleTable& table);
void add_spatial_rules(RuleTable& table);
void add_transfer_rules(RuleTable& table);

const Rule* find_rule(const c10::OperatorName& name);
/// For an operation that is not in the table.
Rule default_rule(const c10::OperatorHandle& handle);
/// Makes the results, and reports the rest of the operation as uncounted.
void count_results_only(Call& call);
/// The operations that have a CPU kernel of their own, but are made of other operations on CUDA.
bool composite_on_cuda(std::string_view name);

// Shared by several files of rules.

Rule foreach_rule();

inline bool is_half(c10::ScalarType dtype) { return dtype == at::kHalf || dtype == at::kBFloat16; }
/// The dtype in which kernels keep statistics and sums.
inline c10::ScalarType accumulator(c10::ScalarType dtype) { return is_half(dtype) ? at::kFloat : dtype; }
inline double elements(const at::Tensor& tensor) { return static_cast<double>(tensor.numel()); }

/// Memory that is freed when the result goes out of scope, for a temporary that does not last the whole call.
c10::DataPtr temporary(std::int64_t bytes);

/// The unit of `gpu` that multiplies `dtype`, as a key of Gpu::flops_per_second.
std::string arithmetic_for(const Gpu& gpu, c10::ScalarType dtype, bool allows_tf32);
bool matmul_allows_tf32();
bool cudnn_allows_tf32();

/// Runs the operation's device-independent decomposition.
void decompose(Call& call, c10::DispatchKey composite = c10::DispatchKey::CompositeExplicitAutograd);

/// CUB's buffer for sorting `count` keys with payloads.
std::int64_t radix_sort_bytes(std::int64_t count, std::int64_t key_bytes, std::int64_t payload_bytes);

/// Takes what a product takes beside its result.
void use_blas_workspace(Blas library);

}  // namespace dryfit::device
