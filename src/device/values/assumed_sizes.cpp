#include "device/values/assumed_sizes.h"

#include "device/session.h"

namespace dryfit::device {
namespace {

/// An input's mark, with the length that the assumed entries have in its shape: a view may have folded others in.
SizeMark inherited_mark(const Invocation& invocation) {
  const Operation& operation = invocation.operation;
  // These put the entries back into a tensor whose size was never in doubt.
  constexpr std::array kScatters = {"index_put", "_index_put", "index_add", "index_copy", "scatter", "masked_scatter"};
  const bool scatters =
      std::ranges::any_of(kScatters, [&](const char* each) { return operation.name.starts_with(each); });
  SizeMark found = invocation.size_mark;
  for (std::size_t index = 0; index < (scatters ? 1 : invocation.arguments.size()); ++index) {
    for_each_tensor(invocation.arguments[index], [&](const at::Tensor& tensor) {
      const VirtualStorage* storage = storage_of(tensor);
      if (found.assumption != kNone || storage == nullptr || storage->size_mark.assumption == kNone) return;
      const auto [assumption, count] = storage->size_mark;
      if (std::ranges::count(tensor.sizes(), count) > 0) {
        found = {assumption, count};
      } else if (tensor.dim() > 0 && count > 1 && tensor.size(0) % count == 0) {
        found = {assumption, std::max(tensor.size(0), count)};
      }
    });
  }
  return found;
}

}  // namespace

void assume_size(Invocation& invocation, std::string_view text, std::int64_t count, std::int64_t most) {
  if (count == 0) {
    if (most > 0) recorder().doubt(text);  // Nothing shows what each entry would cost.
    return;
  }
  recorder().assume(text);
  std::vector<AssumedSize>& sizes = recorder().recording().assumed_sizes;
  const AssumedSize size{.text = std::string(text),
                         .source = recorder().site().source,
                         .most_times = std::max<std::int64_t>((most + count - 1) / count, 1)};
  auto known = std::ranges::find(sizes, size);
  if (known == sizes.end()) known = sizes.insert(known, size);
  invocation.size_mark = {static_cast<Index>(known - sizes.begin()), count};
}

void follow_assumed_sizes(const Invocation& invocation) {
  Recording& recording = recorder().recording();
  const SizeMark mark = recording.assumed_sizes.empty() ? SizeMark{} : inherited_mark(invocation);
  if (mark.assumption == kNone) return;
  const auto give_mark = [&](const at::Tensor& tensor) {
    VirtualStorage* storage = storage_of(tensor);
    if (storage == nullptr || std::ranges::count(tensor.sizes(), mark.count) == 0 ||
        std::cmp_not_equal(tensor.nbytes(), storage->bytes))
      return;
    storage->size_mark = mark;
    if (storage->allocation != kNone) recording.allocations[storage->allocation].assumed_size = mark.assumption;
  };
  const Operation& operation = invocation.operation;
  for (std::size_t index = 0; index < invocation.results.size(); ++index) {
    const bool is_updated =
        index < operation.destinations.size() && !operation.only_writes(operation.destinations[index]);
    if (!is_updated) for_each_tensor(invocation.results[index], give_mark);
  }
}

void blame_assumed_size(const Invocation& invocation) {
  std::optional<OutOfMemory>& failure = recorder().recording().out_of_memory;
  if (failure && failure->assumed_size == kNone) failure->assumed_size = inherited_mark(invocation).assumption;
}

}  // namespace dryfit::device
