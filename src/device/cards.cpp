#include "device/cards.h"

#include "device/session.h"

namespace dryfit {
namespace device {
namespace {

thread_local Index card_of_thread = kNone;
Index first_card = 0;

// Events and generators outlive a Session, and still name their device.
const Job& open_job() {
  static const Job alone;
  const Session* open = Session::current();
  return open == nullptr ? alone : open->job();
}

Index index_of_own_card() {
  const Session* open = Session::current();
  return open == nullptr || open->sees_only_its_card ? 0 : static_cast<Index>(open->job().local_rank());
}

}  // namespace

Index current_card() {
  const Index card = card_of_thread == kNone ? first_card : card_of_thread;
  return card > 0 && card < cuda_device_count() ? card : 0;
}

void set_current_card(Index card) { card_of_thread = card; }

void set_first_card(Index card) {
  first_card = card;
  card_of_thread = kNone;
}

bool is_visiting() { return current_card() >= open_job().devices; }

Index card_at(c10::DeviceIndex index) {
  const c10::DeviceIndex count = cuda_device_count();
  return index >= 0 && index < count ? (index + count - index_of_own_card()) % count : current_card();
}

Index card_of_stream(Index stream) {
  return stream == kNone ? current_card() : std::min(stream / kStreamsPerCard, cuda_device_count() - 1);
}

Index stream_index(const c10::Stream& stream) {
  return (card_at(stream.device_index()) * kStreamsPerCard) + static_cast<Index>(stream.id());
}

c10::Device cuda_device(Index card) {
  return {c10::kCUDA, static_cast<c10::DeviceIndex>((index_of_own_card() + card) % cuda_device_count())};
}

c10::DeviceIndex cuda_device_count() {
  const Session* open = Session::current();
  if (open == nullptr || open->sees_only_its_card) return 1;
  return static_cast<c10::DeviceIndex>(std::max(open->job().local_world_size(), open->job().devices));
}

void check_device_exists(std::int64_t index) {
  const Job& job = open_job();
  const std::int64_t count = static_cast<unsigned char>(cuda_device_count());
  if (index < count) return;
  TORCH_CHECK(job.world_size == 1, "CUDA error: invalid device ordinal. There is no cuda:", index,
              ", because a node of this job has ", count, " GPUs. Use the rank's own, cuda:", index_of_own_card(), ".");
  TORCH_CHECK(false, "CUDA error: invalid device ordinal. There is no cuda:", index, ", because the machine has ",
              count, count == 1 ? " virtual GPU" : " virtual GPUs", ". Give 'dryfit run' --devices ", index + 1, ".");
}

}  // namespace device

std::int64_t current_device_index() { return device::cuda_device().index(); }

void select_device(std::int64_t index) {
  device::check_device_exists(index);
  device::set_current_card(device::card_at(static_cast<c10::DeviceIndex>(index)));
}

}  // namespace dryfit
