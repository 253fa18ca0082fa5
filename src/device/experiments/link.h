#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

// What the agent in a command's process gives to the experiments on made-up values, and asks of them.
namespace dryfit::experiments {

/// What the numbers that need real data read as. The others are for a script that has failed on the usual ones.
enum class Numbers : std::uint8_t { usual, smaller, larger };

struct Plan {
  bool tries_values = true;
  Numbers numbers = Numbers::usual;
  std::vector<std::string> flipped_lines;  ///< Where flags read the other way, as "train.py:12".
};

struct Agent {
  /// Asked once in each process, at its first made-up read.
  std::function<Plan()> plan;
  /// Calls `fork`, which returns true in a trial and false in the original, and keeps the interpreter sound in both.
  std::function<void(const std::function<bool()>& fork)> around_fork;
};

/// From now on this process may be forked at a made-up read.
void begin(Agent agent);

/// Waits for the experiments that are still running and adds what they found to the Recording, or else drops them.
void finish(bool waits);

/// In a trial: the script has come to its end, or cannot go on.
[[noreturn]] void end_trial(bool is_complete);

/// The made-up reads that other values could change. The lines are empty where there was none.
struct LastReads {
  std::string line;
  std::string flag_line;
  bool has_just_read_flag = false;  ///< The GPU has done nothing since.
};
LastReads last_reads();

}  // namespace dryfit::experiments
