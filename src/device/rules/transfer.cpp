// Copies, and the other ways in which values cross between the host and the GPU.

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/copy_native.h>

#include "device/dispatch/execute.h"
#include "device/dispatch/shapes.h"
#include "device/hooks/pinned_memory.h"
#include "device/rules/rules.h"
#include "device/session.h"
#include "device/trace/watch.h"
#include "device/values/bounds.h"
#include "device/values/host_tensors.h"
#include "device/values/reads.h"
#include "device/values/recipe.h"
#include "device/values/values.h"

namespace dryfit::device {
namespace {

void copy_to_host(const at::Tensor& to, const at::Tensor& from, bool is_awaited) {
  const bool is_large = to.numel() >= kLargeHostBytes / to.element_size();
  // Offloading a model's state that is still all zeros would otherwise fill the host's memory.
  if (is_large && to.is_floating_point() && has_usable_values(from)) {
    const auto bytes = static_cast<std::int64_t>(to.nbytes());
    if (session().large_floats_read_bytes + bytes > kLargestKnownBytes) {
      forget_values(from, std::nullopt);
    } else {
      session().large_floats_read_bytes += bytes;
    }
  }
  const Contents contents = computed_contents_of(from);
  // Positions are really written, so the host can compute with them, however many they are.
  const bool are_positions = to.scalar_type() == at::kLong && stated_bounds_of(from).is_finite();
  set_host_contents(to, are_positions ? std::min(contents, Contents::guessed) : contents, stated_bounds_of(from));
  const at::Tensor values = values_of(from);
  const std::optional<at::Tensor> others = note_read(from, values, is_awaited);
  if (!others && is_large && contents >= Contents::unknown && to.is_floating_point()) return zero_lightly(to);
  const PlainDispatch plain;
  to.copy_(others.value_or(values));
}

// Only a plain memcpy crosses the bus, so the GPU's tensor goes through a copy with the host's layout and dtype.
void stage_transfer(Call& call, const at::Tensor& on_gpu, const at::Tensor& on_host) {
  const bool non_blocking = call.flag("non_blocking");
  const bool converts_on_gpu = non_blocking && on_gpu.scalar_type() != on_host.scalar_type();
  const bool host_is_source = on_host.is_same(call.tensor("src"));
  bool same_layout = on_gpu.is_non_overlapping_and_dense();
  if (!on_gpu.is_contiguous() || (!host_is_source && on_host.is_non_overlapping_and_dense())) {
    same_layout =
        same_layout && (on_gpu.strides() == on_host.strides() || (on_gpu.is_contiguous() && on_host.is_contiguous()));
  }
  if (converts_on_gpu || !same_layout) {
    call.scratch(call.tensor("self").numel() * (converts_on_gpu ? on_host : on_gpu).element_size());
  }
  call.work().kind = KernelKind::transfer;
  if (!on_host.has_storage() || !is_pinned(on_host.storage().data())) call.work().form = KernelForm::pageable;
  if (!non_blocking) streams().synchronize();
}

// The source's stream does the copy, once the destination's has finished its work, and that one then waits for it.
void copy_between_cards(Call& call, const at::Tensor& to) {
  Work& work = call.work();
  work.kind = KernelKind::collective;
  work.link_bytes = static_cast<double>(to.numel() * to.element_size());
  work.ranks = 2;
  call.decomposed();
  if (Unrecorded::active()) return;
  recorder().assume_throughout("Cards copy straight to one another, over the link in their data sheet.");
  const Index source = Streams::current();
  const Index destination = Streams::current(card_at(to.device().index()));
  streams().wait(source, streams_with(destination).mark(destination));
  record(call.invocation(), source);
  streams_with(destination).wait(destination, streams().mark(source));
}

// This is the one use of the driver, which the tensor's owner has already started. The bytes cross as they lie, so that
// the real GPU takes no memory and runs no kernel.
at::Tensor read_real_gpu(const at::Tensor& tensor) {
  const auto span = static_cast<std::int64_t>(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1));
  at::Tensor host = at::empty({span}, at::TensorOptions(tensor.dtype()));
  at::native::copy_(host, tensor.as_strided({span}, {1}));
  return host.as_strided(tensor.sizes(), tensor.strides());
}

void copy_from_real_gpu(const at::Tensor& to, const at::Tensor& from) {
  const PlainDispatch plain;
  if (to.is_cpu()) {
    to.copy_(read_real_gpu(from));
  } else if (from.numel() > kLargestKnownBytes / from.element_size() ||
             (is_weight(from) && from.numel() > kMostFloats)) {
    forget_values(to, std::nullopt);
  } else {
    copy_values(to, read_real_gpu(from));
  }
}

void copy(Call& call) {
  const at::Tensor to = call.tensor("self");
  const at::Tensor from = call.tensor("src");
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta() || to.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (from.sizes() != to.sizes()) {
    const at::DimVector broadcast = at::infer_size_dimvector(to.sizes(), from.sizes());
    TORCH_CHECK(to.sizes() == broadcast, "output with shape ", to.sizes(), " doesn't match the broadcast shape ",
                broadcast);
  }
  if (to.is_meta() || to.numel() == 0 || to.is_same(from)) {
    call.decomposed();
    return;
  }
  at::assert_no_internal_overlap(to);
  call.keep_values();
  note_copy(to, from);
  if (from.is_cuda() && storage_of(from) == nullptr) {
    copy_from_real_gpu(to, from);
    return;
  }
  if (to.is_cpu()) {
    stage_transfer(call, from, to);
    copy_to_host(to, from, !call.flag("non_blocking"));
    return;
  }
  if (from.is_cpu()) stage_transfer(call, to, from);
  if (from.is_cuda() && from.device() != to.device()) copy_between_cards(call, to);
  copy_values(to, from);
}

void read_scalar(Call& call) {
  const at::Tensor self = call.tensor("self");
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  const at::Tensor values = values_of(self);
  const at::Tensor given = note_read(self, values).value_or(values);
  streams().synchronize();
  const PlainDispatch plain;
  call.result(at::_local_scalar_dense(given));
}

void equal(Call& call) {
  const at::Tensor left = call.tensor("self");
  const at::Tensor right = call.tensor("other");
  if (left.sizes() != right.sizes() || left.is_set_to(right)) {
    call.result(left.sizes() == right.sizes());
  } else {
    call.result(at::eq(left, right).all().item<bool>());
  }
  call.decomposed();
}

void check_assertion(Call& call) {
  const at::Tensor condition = call.tensor("self");
  if (!is_known_now(condition)) return;
  const PlainDispatch plain;
  TORCH_CHECK(values_of(condition).is_nonzero(), "CUDA error: device-side assert triggered. ",
              call.arguments().size() > 1 ? call.argument("assert_msg").toStringView() : "");
}

// torch.distributions validates its arguments through this. Only real values can fail that.
void all_true(Call& call) {
  const at::Tensor flags = call.tensor("self");
  const at::Tensor result = flags.all();
  if (contents_of(flags) != Contents::known) {
    forget_values(result, 1);
    storage_of(result)->bounds = {1, 1};
  }
  call.result(result);
  call.decomposed();
}

// A decomposition's status is read on the host. With no data it cannot have failed.
void check_linalg_status(Call& call) {
  if (is_known_now(call.tensor("info"))) decompose(call);
  streams().synchronize();
}

}  // namespace

void add_transfer_rules(RuleTable& table) {
  table.add({"copy_.default"}, {.run = copy, .mixes_devices = true, .overwrites = true, .replaces_composite = true});
  table.add({"_local_scalar_dense"}, {.run = read_scalar, .kind = KernelKind::transfer});
  table.add({"equal"}, {.run = equal});
  table.add({"_is_all_true"}, {.run = all_true, .replaces_composite = true});
  table.add({"_assert_async"}, {.run = check_assertion});
  table.add({"_linalg_check_errors"},
            {.run = check_linalg_status, .kind = KernelKind::transfer, .replaces_composite = true});
}

}  // namespace dryfit::device
