#pragma once

#include <cstdint>
#include <functional>
#include <map>

// Which values an experiment tries, and what it concludes from the GPU's requests. It knows no tensor and no process.
namespace dryfit::experiments {

struct Variant {
  enum class Side : std::uint8_t { usual, above, below };

  Side side = Side::usual;
  int rung = 0;             ///< 0 is the most extreme. The next ones are for a script that does not get past it.
  bool is_further = false;  ///< Beyond the rung, to see whether sizes go on growing.
};

/// What there is to try on one side of the usual value.
struct Room {
  int rungs = 0;
  bool is_open = false;  ///< No value on this side is the most extreme.
};

struct Question {
  Room above;
  Room below;
};

enum class Ending : std::uint8_t {
  cut,         ///< The script failed, or waited for something that a trial lacks.
  complete,    ///< It did all that an experiment looks at, or came to its end.
  work_limit,  ///< It had not, after as many operations as a trial gets.
  ran_out,     ///< Of the GPU's memory.
  too_costly   ///< In the host's time or memory.
};

/// What one operation on one line asked of the GPU.
struct Requests {
  std::int64_t count = 0;
  std::int64_t total_bytes = 0;
  std::int64_t largest_bytes = 0;
  bool operator==(const Requests&) const = default;
};

/// What the script did with one variant.
struct Trial {
  Ending ending = Ending::cut;
  bool has_read = false;
  std::size_t steps = 0;
  std::int64_t operations = 0;
  std::int64_t peak_bytes = 0;
  std::int64_t operations_at_peak = 0;
  std::map<std::uint64_t, Requests> requests;
};

/// Plain data, since it crosses from one process to another.
struct Answer {
  enum class Kind : std::uint8_t { untried, too_costly, bounded, size_follows, runs_out };

  Kind kind = Kind::untried;
  std::int64_t usual_peak_bytes = 0;
  std::int64_t least_peak_bytes = 0;  ///< Among the values with which the script did the same work on smaller tensors.
  std::int64_t largest_peak_bytes = 0;
  bool avoids_running_out = false;  ///< The usual value ran out of memory, and such a value did not.
};

Answer judge(const Question& question, const std::function<Trial(const Variant&)>& run);

}  // namespace dryfit::experiments
