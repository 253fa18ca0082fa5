#pragma once

#include "device/ranks/peers.h"
#include "dryfit/rule.h"

namespace dryfit::device {

enum class Pattern : std::uint8_t {
  all_reduce,
  reduce,
  broadcast,
  gather,
  reduce_scatter,
  scatter,
  all_to_all,
  barrier
};

/// One collective, as this rank calls it.
struct Exchange {
  const Call& call;
  Pattern pattern;
  Group& group;
  const Turn& turn;
  const std::vector<at::Tensor>& inputs;
  const std::vector<at::Tensor>& outputs;
};

/// Gives the outputs the values that the other ranks really sent. False unless they are small, and those ranks run.
bool exchange_values(const Exchange& exchange);

}  // namespace dryfit::device
