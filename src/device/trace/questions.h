#pragma once

#include <cstdint>
#include <string_view>

#include "dryfit/recording.h"

namespace at {
class Tensor;
}

// What the Python package asks of the open virtual GPU, and tells it, to explain a peak.
namespace dryfit::watch {

/// How many events have been recorded, those that were thinned out included.
std::int64_t position();

/// What is allocated now, beside the model, its optimizer and workspaces.
std::int64_t unclaimed_bytes();

/// Records an Observation at the current line, once.
void observe(std::string_view kind, std::string_view text, Index module = kNone, Index tensor = kNone);
void set_collecting_garbage(bool is_collecting);
/// A backward pass that builds a graph has gradients switched on, as recomputation does.
void set_backward_builds_graph(bool builds);
/// Says that only views of this many bytes keep the tensor's storage alive.
void note_small_views(const at::Tensor& view, std::int64_t bytes);

}  // namespace dryfit::watch
