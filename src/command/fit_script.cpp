// Short runs find the size at which the first steps fit. Looking ahead then confirms it, or goes on from there.

#include "command/fit_script.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "command/trials.h"
#include "core/analysis/size_search.h"
#include "dryfit/error.h"
#include "dryfit/units.h"

namespace dryfit {
namespace {

using Progress = std::function<void(const std::string&)>;

constexpr std::int64_t kLargestValue = 1 << 20;

std::string placeholder_in(const std::vector<std::string>& command) {
  const auto has = [&](std::string_view mark) {
    return std::ranges::any_of(command, [&](const std::string& word) { return word.find(mark) != std::string::npos; });
  };
  if (has("{batch}") == has("{seq}")) {
    throw UsageError(
        fmt::format("The command must hold either {{batch}} or {{seq}}, but holds {}. Write it as in: dryfit "
                    "fit -- train.py --batch-size {{batch}}",
                    has("{batch}") ? "both" : "neither"));
  }
  return has("{batch}") ? "batch" : "seq";
}

std::vector<std::string> filled_in(std::vector<std::string> words, const std::string& name, std::int64_t value) {
  const std::string mark = "{" + name + "}";
  for (std::string& word : words) {
    for (std::size_t place = word.find(mark); place != std::string::npos; place = word.find(mark, place))
      word.replace(place, mark.size(), std::to_string(value));
  }
  return words;
}

/// The line of a failed command's output that says the most: that of Python's error, or else the last.
std::string last_words(const std::string& output) {
  std::vector<std::string> lines = split(output, '\n');
  std::erase_if(lines, [](const std::string& line) { return trim(line).empty(); });
  const auto names_an_error = [](const std::string& line) { return line.find("Error: ") != std::string::npos; };
  const auto error = std::find_if(lines.rbegin(), lines.rend(), names_an_error);
  if (lines.empty()) return "it printed nothing";
  return std::string(trim(error != lines.rend() ? *error : lines.back()).substr(0, 300));
}

class ScriptSearch {
 public:
  ScriptSearch(const std::vector<std::string>& command, const RunOptions& options, const Progress& progress)
      : command_(command), name_(placeholder_in(command)), options_(options), progress_(progress) {
    options_.device.overcommit = true;  // What a failed run would have needed guides the search.
    options_.files = Files::discard;
  }

  Fit find() {
    const bool is_seq = name_ == "seq";
    RunOptions brief = options_;
    brief.steps = 2;
    std::int64_t value = search(brief, is_seq ? 128 : 8, kLargestValue);
    if (value > 0) value = search(options_, value, value);
    if (runs_.empty())
      throw Error(fmt::format("The command fails at every {} that was tried. {}", name_, failures_.rbegin()->second));
    Fit fit{.goal = is_seq ? FitGoal::longest_seq : FitGoal::largest_batch,
            .title = join(command_, " "),
            .gpu = runs_.begin()->second.recording->gpu.name,
            .batch = is_seq ? 0 : value,
            .seq = is_seq ? std::optional(value) : std::nullopt,
            .estimate = value > 0 ? runs_.at(value) : runs_.begin()->second,
            .world_size = runs_.begin()->second.recording->job.world_size,
            .runs = count_};
    if (value == kLargestValue)
      fit.obstacle =
          "That is the most that dryfit tries. The command may not use the value, or its data may be smaller.";
    if (failures_.contains(value + 1)) fit.obstacle = failures_.at(value + 1);
    if (value > 0 && runs_.contains(value + 1)) fit.next = runs_.at(value + 1);
    return fit;
  }

 private:
  std::int64_t search(const RunOptions& options, std::int64_t first, std::int64_t most) {
    SizeSearch search([&](std::int64_t value) { return run(value, options); }, 1, most);
    search.try_size(first);
    return search.finish();
  }

  std::optional<Need> run(std::int64_t value, const RunOptions& options) {
    ++count_;
    runs_.erase(value);
    const auto [result, output] = trials_.run(filled_in(command_, name_, value), options);
    const Estimate& estimate = result.estimate;
    const Recording& recording = *estimate.recording;
    const std::string label = fmt::format("{} {}", name_, format_count(value));
    has_trained_ |= !recording.steps.empty();
    if (!estimate.out_of_memory &&
        (recording.cut_short || recording.allocations.empty() || (has_trained_ && recording.steps.empty()))) {
      failures_[value] = recording.cut_short             ? fmt::format("At {} it fails: {}", label, last_words(output))
                         : recording.allocations.empty() ? fmt::format("At {} it puts nothing on the GPU.", label)
                                                         : fmt::format("At {} it makes no step.", label);
      progress_(failures_[value]);
      return std::nullopt;
    }
    progress_(fmt::format("{}{}: {}, with a peak of {}", label, recording.look_ahead ? ", looking ahead" : "",
                          estimate.fits ? "fits" : "does not fit", format_bytes(estimate.memory.peak_allocated_bytes)));
    return Need(runs_[value] = estimate);
  }

  std::vector<std::string> command_;
  std::string name_;
  RunOptions options_;
  const Progress& progress_;
  launch::Trials trials_;
  std::map<std::int64_t, Estimate> runs_;
  std::map<std::int64_t, std::string> failures_;
  std::int64_t count_ = 0;
  bool has_trained_ = false;
};

}  // namespace

Fit fit_script(const std::vector<std::string>& command, const RunOptions& options, const Progress& progress) {
  if (!options.device.memory.empty() && !parse_memory(options.device.memory))
    throw UsageError("Everything fits in unlimited memory. Give --memory a size, or leave it out.");
  return ScriptSearch(command, options, progress).find();
}

}  // namespace dryfit
