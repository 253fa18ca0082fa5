#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace torch::autograd::profiler {
struct KinetoEvent;
}

namespace dryfit::profiling {

/// What the tally needs of one of Kineto's events.
struct TraceEvent {
  enum class Kind : std::uint8_t { operation, python_call, host_memory, gpu_memory, kernel };

  Kind kind = Kind::operation;
  std::string name;
  std::uint64_t start_ns = 0;
  std::uint64_t end_ns = 0;
  std::uint64_t correlation = 0;  ///< An operation's own number, or that of the operation which launched a kernel.
  std::uint64_t thread = 0;
  std::int64_t bytes = 0;  ///< Negative where memory is freed.
  std::string shapes;
  double flops = 0;
  bool nests = true;                 ///< False for an asynchronous call, which has no self time, parent or children.
  std::int64_t sequence = -1;        ///< Autograd's number, which ties backward work to forward work.
  std::uint64_t forward_thread = 0;  ///< Set in backward only.
  std::vector<std::string> stack;    ///< Innermost first, where Python's calls are no events of their own.
};

/// Leaves out the CUDA runtime's own calls.
std::vector<TraceEvent> read_events(const std::vector<torch::autograd::profiler::KinetoEvent>& events);

}  // namespace dryfit::profiling
