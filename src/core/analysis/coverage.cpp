// Says which parts of a script's real run were looked at.

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "core/analysis/causes.h"
#include "dryfit/units.h"

namespace dryfit {
namespace {

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

std::string describe_steps(const Recording& recording, const LookAhead& ahead) {
  const std::int64_t steps = std::ssize(recording.steps);
  std::string text = ahead.real_steps > steps
                         ? fmt::format("{} of {}", format_count(steps), counted(ahead.real_steps, "step"))
                         : counted(steps, "step");
  const auto is_epoch = [](const LoaderPass& pass) { return pass.trains && pass.batches > 1; };
  if (const std::int64_t epochs = std::ranges::count_if(ahead.passes, is_epoch); epochs > 1)
    text += " in " + counted(epochs, "epoch");
  return text;
}

/// What was seen of the training data, or else of whatever data there was.
std::string describe_data(const LookAhead& ahead) {
  const auto rank = [](const LoaderPass& pass) { return std::pair(pass.trains, pass.batches_read); };
  const auto pass = std::ranges::max_element(ahead.passes, {}, rank);
  if (pass == ahead.passes.end() || pass->batches_read < 2) return "";
  const bool read_all = pass->real_batches > 0 && pass->batches_read >= pass->real_batches;
  const std::string read = format_count(read_all ? pass->real_batches : pass->batches_read);
  std::string among = read_all ? fmt::format("all {} batches", read)
                               : fmt::format("{}{} batches", read,
                                             pass->real_batches > 0 ? " of " + format_count(pass->real_batches) : "");
  if (pass->batches >= pass->batches_read) return among;
  return pass->largest.empty() ? fmt::format("batches of one size ({} were read)", among)
                               : fmt::format("the largest ({}) of {}", pass->largest, among);
}

/// Where in the real run the failure falls, which the number of a step in a shortened one does not say.
std::string place_failure(const OutOfMemory& failure, const LookAhead& ahead) {
  const auto holds_it = [&](const LoaderPass& pass) {
    return pass.begin <= failure.event && failure.event <= pass.end;
  };
  const auto pass = std::find_if(ahead.passes.rbegin(), ahead.passes.rend(), holds_it);
  if (pass == ahead.passes.rend() || !failure.raised) return "";
  const char* const loop = pass->trains ? "training" : "validation";
  const std::string total = pass->real_batches > 0 ? " of " + format_count(pass->real_batches) : "";
  if (pass->largest.empty() || failure.event < pass->largest_event)
    return fmt::format(" Memory ran out in {}, at batch {}{}.", loop, format_count(pass->batches), total);
  return fmt::format(
      " Memory ran out on the largest {} batch ({}){}.", loop, pass->largest,
      pass->largest_number > 0 ? fmt::format(", which is batch {}{}", format_count(pass->largest_number), total) : "");
}

}  // namespace

std::string describe_coverage(const Recording& recording) {
  if (!recording.look_ahead || recording.allocations.empty()) return "";
  const LookAhead& ahead = *recording.look_ahead;
  std::vector<std::string> parts;
  if (!recording.steps.empty()) parts.push_back(describe_steps(recording, ahead));
  if (std::string data = describe_data(ahead); !data.empty()) parts.push_back(std::move(data));
  if (ahead.validated) parts.emplace_back("validation");
  if (ahead.reached_end) parts.emplace_back("the script to its end");
  if (parts.empty()) return "";
  return fmt::format("Covered: {}.{}", join(parts, "; "),
                     recording.out_of_memory ? place_failure(*recording.out_of_memory, ahead) : "");
}

}  // namespace dryfit
