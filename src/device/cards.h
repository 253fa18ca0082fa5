#pragma once

#include <c10/core/Stream.h>

#include "dryfit/recording.h"

// A card is a place among the node's GPUs, counted from the process's own. That is torch's index too, except in a job
// of several ranks. There only card 0 is recorded, and what a rank puts on any other is a visit.
namespace dryfit::device {

/// A Recording numbers the streams of all cards in one row, with this many for each.
inline constexpr Index kStreamsPerCard = 128;

/// Each thread has its own.
Index current_card();
void set_current_card(Index card);

/// The card of the threads that have selected none.
void set_first_card(Index card);
/// Whether the current card is another rank's.
bool is_visiting();

/// The current one for an index that the node lacks, such as a negative one.
Index card_at(c10::DeviceIndex index);
Index card_of_stream(Index stream);
Index stream_index(const c10::Stream& stream);
c10::Device cuda_device(Index card = current_card());

/// The GPUs of this node.
c10::DeviceIndex cuda_device_count();
/// Throws as CUDA would if the node has no such GPU.
void check_device_exists(std::int64_t index);

/// Makes a card the current one for as long as it lives.
class OnCard {
 public:
  explicit OnCard(Index card) : before_(current_card()) { set_current_card(card); }
  OnCard(const OnCard&) = delete;
  OnCard& operator=(const OnCard&) = delete;
  ~OnCard() { set_current_card(before_); }

 private:
  Index before_;
};

}  // namespace dryfit::device
