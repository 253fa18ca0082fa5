#include "device/experiments/report.h"

#include <fmt/format.h>

#include <cmath>

#include "device/session.h"

namespace dryfit::experiments {
namespace {

std::string_view what_was_read(const Subject& subject) {
  return subject.is_from_other_ranks ? "A value from ranks that were not run is taken to equal this rank's own"
                                     : "A value that needs real data was made up";
}

void add_note(const Subject& subject, std::string_view rest, bool warns) {
  const Assumption note{
      .text = fmt::format("{}{}", what_was_read(subject), rest), .source = subject.source, .warns = warns};
  std::vector<Assumption>& notes = device::recorder().recording().assumptions;
  if (std::ranges::find(notes, note) == notes.end()) notes.push_back(note);
}

}  // namespace

Subject::Subject(const Read& read, Index line)
    : source(line),
      is_from_other_ranks(read.contents == device::Contents::alike),
      is_like_a_size(!is_from_other_ranks && ((read.is_whole() && std::isinf(read.bounds.high)) ||
                                              (read.bounds.are_counts && read.contents == device::Contents::typical))) {
}

void report(const Subject& subject, const Answer& answer) {
  using enum Answer::Kind;
  const std::string_view remedy = subject.is_from_other_ranks ? " --rank all runs them." : "";
  if (answer.kind == size_follows) add_note(subject, ", and a size follows from it. A real run's can be larger.", true);
  if (answer.kind == runs_out)
    add_note(subject, fmt::format(", and with another the card runs out of memory.{}", remedy), true);
  if (answer.kind == too_costly)
    add_note(subject, ", and trying others took too long. A size may follow from it.", true);
  if (answer.kind == untried)
    add_note(subject, ", and others could not be tried for a whole step. A size may follow from it.",
             subject.is_like_a_size);
  if (answer.kind >= size_follows ||
      (answer.least_peak_bytes == answer.largest_peak_bytes && !answer.avoids_running_out))
    return;
  device::recorder().recording().assumed_sizes.push_back({.text = fmt::format("{}.", what_was_read(subject)),
                                                          .source = subject.source,
                                                          .usual_peak_bytes = answer.usual_peak_bytes,
                                                          .least_peak_bytes = answer.least_peak_bytes,
                                                          .largest_peak_bytes = answer.largest_peak_bytes,
                                                          .ran_out = answer.avoids_running_out});
}

void report_without_experiment(const Subject& subject) {
  if (subject.is_like_a_size)
    device::recorder().doubt(
        "A whole number that needs real data was made up, and a size may follow from it. 'dryfit run' tries others.");
}

}  // namespace dryfit::experiments
