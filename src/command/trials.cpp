#include "command/trials.h"

#include <algorithm>
#include <cstdlib>

#include "base/files.h"
#include "base/json.h"
#include "command/command_line.h"
#include "command/dry_run.h"
#include "command/start.h"
#include "dryfit/error.h"

namespace dryfit::launch {
namespace {

/// Libraries name these files by what they hold, so the next run may as well find them.
bool is_cache(const fs::path& file) {
  const auto is_below = [&](const char* variable) {
    const char* const folder = std::getenv(variable);
    return folder != nullptr && folder[0] == '/' && file.string().starts_with((fs::path(folder) / "").string());
  };
  const auto is_cache_folder = [](const fs::path& part) { return part == ".cache" || part == "__pycache__"; };
  return std::ranges::any_of(file, is_cache_folder) || is_below("HF_HOME") || is_below("TORCH_HOME");
}

void remove_results(const fs::path& folder) {
  for (const fs::path& file : entries_of(folder)) {
    const fs::path kind = file.extension();
    if (kind == ".working" || kind == ".end" || kind == ".recording" || file.filename() == "notes") fs::remove(file);
  }
}

}  // namespace

void Trials::start(const std::vector<std::string>& words, const RunOptions& options) {
  RunOptions plain = options;
  plain.look_ahead_seconds = 0;
  Command command = dry_run_of(words, plain);
  const std::vector<std::string> program = program_of(command);
  command.words = {"-m", "dryfit._agent.trials"};
  command.words.insert(command.words.end(), program.begin(), program.end());
  server_.emplace(command);
  wait_for("ready");
  at_start_ = server_->changes();
  notes_ = server_->notes();
  left_over_.clear();
}

void Trials::wait_for(const char* name) {
  if (!server_ || !server_->wait_for(server_->folder() / name)) throw Error("The search was interrupted.");
}

// A script might resume from the last trial's checkpoint, or read data that was cut to another length.
void Trials::plan_clean_up() {
  if (!server_) return;
  const Changes changes = server_->changes();
  left_over_.clear();
  for (const auto& [file, place] : changes.created) {
    if (!is_cache(file) && !at_start_.created.contains(file)) left_over_.push_back(file);
  }
  // Only a new sandbox brings back a file that was changed.
  const auto was_changed = [&](const auto& entry) {
    return !is_cache(entry.first) && !at_start_.spared.contains(entry.first);
  };
  if (std::ranges::any_of(changes.spared, was_changed)) server_.reset();
}

Trials::Result Trials::run(const std::vector<std::string>& words, const RunOptions& options) {
  if (!server_) start(words, options);
  Running& server = server_.value();  // NOLINT(bugprone-unchecked-optional-access): it has been started.
  const fs::path folder = server.folder();
  const Command command = dry_run_of(words, options);
  fs::remove(folder / "status");
  remove_results(folder);
  write_file(folder / "trial",
             dump_json({{"program", program_for(words, python().interpreter)},
                        {"settings", Json::parse(command.settings)},
                        {"left_over", left_over_}}),
             true);
  wait_for("status");
  Outcome outcome{.status = read_json(folder / "status").get<int>(), .notes = server.notes()};
  outcome.notes.insert(outcome.notes.end(), notes_.begin(), notes_.end());
  Result result{conclude(words, options, outcome, folder), read_text_file(folder / "output")};
  plan_clean_up();
  return result;
}

}  // namespace dryfit::launch
