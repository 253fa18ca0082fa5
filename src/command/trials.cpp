#include "command/trials.h"

#include "base/files.h"
#include "command/dry_run.h"
#include "dryfit/error.h"

namespace dryfit::command {

void Trials::start(Command command) {
  const std::vector<std::string> program = program_of(command);
  command.words = {"-m", "dryfit._agent.fork_server", "0"};
  command.words.insert(command.words.end(), program.begin(), program.end());
  command.settings["look_ahead_seconds"] = 0;
  command.reuses_scripts_files = false;
  server_ = std::make_unique<Supervisor>(std::move(command));
  serve_until([&] { return server_->trials().is_waiting_for_a_task(); });
  at_start_ = server_->changes();
  notes_ = server_->take_outcome().notes;
  left_over_.clear();
}

void Trials::serve_until(const std::function<bool()>& is_done) {
  if (!server_->serve_until(is_done)) throw Error("The search was interrupted.");
}

// A script might resume from the last trial's checkpoint, or read data that was cut to another length.
void Trials::plan_clean_up() {
  const sandbox::Changes changes = server_->changes();
  const auto may_stay = [](const fs::path& file) {
    return file.parent_path().filename() == "__pycache__" || sandbox::is_in_library_cache(file);
  };
  left_over_.clear();
  for (const auto& [file, place] : changes.created) {
    if (!may_stay(file) && !at_start_.created.contains(file)) left_over_.push_back(file);
  }
  std::copy_if(changes.new_folders.rbegin(), changes.new_folders.rend(), std::back_inserter(left_over_),
               [&](const fs::path& folder) { return !at_start_.new_folders.contains(folder); });
  // Only a new sandbox brings back a file that was changed.
  const auto was_changed = [&](const auto& entry) {
    return !may_stay(entry.first) && !at_start_.spared.contains(entry.first);
  };
  if (std::ranges::any_of(changes.spared, was_changed)) server_.reset();
}

Trials::Result Trials::run(const std::vector<std::string>& words, const RunOptions& options) {
  auto [result, suspects, output] = run_attempts(
      dry_run_of(words, options), [&](const Command& each) { return run_once(each, options); },
      [](const std::string&) {});
  return {std::move(result), std::move(output)};
}

Attempt Trials::run_once(const Command& command, const RunOptions& options) {
  if (!server_) start(command);
  const fs::path output = server_->folder() / "output.txt";
  Forks& forks = server_->trials();
  server_->set_settings(command.settings);
  forks.start(++count_, {{"program", program_of(command)}, {"output", output}, {"left_over", left_over_}});
  serve_until([&] { return forks.status_of(count_) && forks.is_waiting_for_a_task(); });
  Outcome outcome = server_->take_outcome();
  outcome.status = forks.status_of(count_).value();
  outcome.notes.insert(outcome.notes.end(), notes_.begin(), notes_.end());
  Attempt attempt = conclude(command.words, options, std::move(outcome));
  attempt.output = Secrets(command.words, sandbox::current_variables()).hide(read_file(output));
  plan_clean_up();
  return attempt;
}

}  // namespace dryfit::command
