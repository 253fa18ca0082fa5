#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "dryfit/job.h"

namespace dryfit::command {

using Variables = std::map<std::string, std::string>;

/// What a job or a step asks of Slurm, as the variables that Slurm would set.
class SlurmJob {
 public:
  explicit SlurmJob(Variables asked = {}) : asked_(std::move(asked)) {}

  /// Reads the options of sbatch or srun that `words` start with, and returns the rest.
  std::vector<std::string> read(const std::vector<std::string>& words);

  void give_size_to(Job& job) const;
  /// Those of the first task on the first node, which stands for all.
  [[nodiscard]] Variables variables() const;
  [[nodiscard]] const Variables& asked() const { return asked_; }
  [[nodiscard]] std::int64_t tasks() const;

 private:
  [[nodiscard]] std::int64_t number(const char* variable, std::int64_t otherwise) const;
  [[nodiscard]] std::int64_t nodes() const;
  [[nodiscard]] std::int64_t gpus_per_node() const;

  Variables asked_;
};

/// With Unix's line endings, whichever it was saved with.
std::string batch_script_text(const std::filesystem::path& file);

/// No value unless the command is a file with #SBATCH lines, or one that is named like such a file.
std::optional<SlurmJob> read_batch_script(const std::vector<std::string>& words);

/// What dryfit/_agent/srun.py needs to run srun's `words`, given the caller's SLURM_ `variables`.
Json plan_step(const std::vector<std::string>& words, const Variables& variables);

/// Whether the command names srun, or this machine has it. Any other must not find one, as libraries look for it.
bool may_call_srun(const std::vector<std::string>& words, const std::string& search_path);

/// Shell scripts by name, which stand in for a cluster's programs. Only a batch job gets more than srun.
Variables cluster_programs(const std::string& python, bool is_batch_job);

}  // namespace dryfit::command
