#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "dryfit/recording.h"

namespace at {
class Tensor;
}

// What the Python package asks of the open virtual GPU, and tells it, to look ahead and to explain a peak.
namespace dryfit::watch {

/// How many events have been recorded.
std::size_t position();

struct Activity {
  std::int64_t operations = 0;
  bool computes = false;  ///< Some operation had FLOPs, so it was more than moving data.
};
Activity activity_since(std::size_t event);

/// What each round of a loop adds to the peak, and the line that adds the most.
std::pair<std::int64_t, Index> growth(const std::vector<std::size_t>& boundaries);

/// What is allocated now, beside the model, its optimizer and workspaces.
std::int64_t unclaimed_bytes();

void set_look_ahead(LookAhead ahead);
/// Says what the step that has just ended gave its model.
void set_step_size(std::int64_t samples, std::int64_t tokens);
/// Records an Observation at the current line, once.
void observe(std::string_view kind, std::string_view text, Index module = kNone, Index tensor = kNone);
void set_collecting_garbage(bool is_collecting);
/// A backward pass that builds a graph has gradients switched on, as recomputation does.
void set_backward_builds_graph(bool builds);
/// Says that only views of this many bytes keep the tensor's storage alive.
void note_small_views(const at::Tensor& view, std::int64_t bytes);

}  // namespace dryfit::watch
