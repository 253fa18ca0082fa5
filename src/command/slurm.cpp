#include "command/slurm.h"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <sstream>

#include "base/files.h"
#include "base/numbers.h"
#include "base/text.h"
#include "dryfit/units.h"

namespace dryfit::command {
namespace {

struct SlurmOption {
  std::string_view name;
  char letter;
  const char* variable;
};

constexpr std::array<SlurmOption, 14> kSlurmOptions = {{{"nodes", 'N', "SLURM_JOB_NUM_NODES"},
                                                        {"ntasks", 'n', "SLURM_NTASKS"},
                                                        {"ntasks-per-node", 0, "SLURM_NTASKS_PER_NODE"},
                                                        {"tasks-per-node", 0, "SLURM_NTASKS_PER_NODE"},
                                                        {"gpus", 'G', "SLURM_GPUS"},
                                                        {"gpus-per-node", 0, "SLURM_GPUS_PER_NODE"},
                                                        {"gres", 0, "SLURM_GPUS_ON_NODE"},
                                                        {"gpus-per-task", 0, "SLURM_GPUS_PER_TASK"},
                                                        {"cpus-per-task", 'c', "SLURM_CPUS_PER_TASK"},
                                                        {"job-name", 'J', "SLURM_JOB_NAME"},
                                                        {"partition", 'p', "SLURM_JOB_PARTITION"},
                                                        {"account", 'A', "SLURM_JOB_ACCOUNT"},
                                                        {"array", 'a', "SLURM_ARRAY_TASK_ID"},
                                                        {"gpu-bind", 0, "SLURM_GPU_BIND"}}};

// Any other option takes the next word, unless it has its value already.
bool takes_no_word(std::string_view name) {
  constexpr std::string_view kSwitches =
      " E H I K O Q X Z k l s u v vv contiguous exact exclusive hold immediate kill-on-bad-exit label multi-prog nice "
      "overcommit overlap oversubscribe preserve-env propagate pty quiet requeue spread-job unbuffered verbose whole "
      "container-mount-home container-remap-root container-writable ";
  return name.starts_with("no-") || kSwitches.find(fmt::format(" {} ", name)) != std::string_view::npos;
}

/// The count in a list such as "gpu:h100:8,nvme:1". No value if it names no GPU.
std::optional<std::string> gpus_among(const std::string& resources) {
  for (const std::string& each : split(resources, ',')) {
    if (!each.starts_with("gpu")) continue;
    const std::string last = split(each, ':').back();
    return last.find_first_not_of("0123456789") == std::string::npos ? last : "1";
  }
  return std::nullopt;
}

/// Empty for what is no file, or is larger than Slurm lets a script be.
std::string script_text(const std::filesystem::path& file) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(file, error) || std::filesystem::file_size(file, error) > 4 * kMiB) return {};
  std::ifstream stream(file);
  return {std::istreambuf_iterator<char>(stream), {}};
}

}  // namespace

std::vector<std::string> SlurmJob::read(const std::vector<std::string>& words) {
  auto word = words.begin();
  while (word != words.end() && word->size() > 1 && word->starts_with('-')) {
    const std::string text = *word++;
    if (text == "--") break;
    const bool is_long = text.starts_with("--");
    const std::size_t end = is_long ? std::min(text.find('='), text.size()) : 2;
    const std::string name = text.substr(is_long ? 2 : 1, is_long ? end - 2 : 1);
    std::optional<std::string> value = text.substr(std::min(end + (text[end] == '=' ? 1 : 0), text.size()));
    if (end == text.size() && !takes_no_word(name) && word != words.end()) value = *word++;
    const auto* const option = std::ranges::find_if(
        kSlurmOptions, [&](const SlurmOption& each) { return is_long ? each.name == name : each.letter == name[0]; });
    if (option == kSlurmOptions.end()) continue;
    std::erase_if(*value, [](char each) { return each == '"' || each == '\''; });
    if (option->name == "array") value = value->substr(0, value->find_first_of("-,%"));
    if (option->name == "gres") value = gpus_among(*value);
    if (value) asked_[option->variable] = *value;
  }
  return {word, words.end()};
}

// A count may follow a type, as in "h100:8", or be a range, of which the least is taken.
std::int64_t SlurmJob::number(const char* variable, std::int64_t otherwise) const {
  constexpr std::int64_t kMost = 1 << 20;
  const auto found = asked_.find(variable);
  if (found == asked_.end()) return otherwise;
  const std::string count = found->second.substr(found->second.rfind(':') + 1);
  const std::string name =
      fmt::format("The Slurm job's {}", lower_case(variable).substr(std::string_view("SLURM_").size()));
  const std::int64_t value = parse_integer(name, count.substr(0, count.find('-', 1)));
  if (value < 0 || value > kMost)
    throw UsageError(fmt::format("{} must be between 0 and {}, but is {}.", name, kMost, value));
  return value == 0 ? otherwise : value;
}

std::int64_t SlurmJob::nodes() const {
  const std::int64_t usual = Job().gpus_per_node;
  const std::int64_t per_node = number("SLURM_GPUS_PER_NODE", number("SLURM_GPUS_ON_NODE", usual));
  const std::int64_t tasks = number("SLURM_NTASKS", 1);
  const std::int64_t gpus = number("SLURM_GPUS", tasks * number("SLURM_GPUS_PER_TASK", 1));
  const std::int64_t by_tasks = number("SLURM_NTASKS_PER_NODE", 0);
  const bool counts_tasks = by_tasks > 0 && asked_.contains("SLURM_NTASKS");
  return number("SLURM_JOB_NUM_NODES", counts_tasks ? ceil_div(tasks, by_tasks) : ceil_div(gpus, per_node));
}

std::int64_t SlurmJob::tasks() const { return number("SLURM_NTASKS", nodes() * number("SLURM_NTASKS_PER_NODE", 1)); }

std::int64_t SlurmJob::gpus_per_node() const {
  const std::int64_t gpus = number("SLURM_GPUS", tasks() * number("SLURM_GPUS_PER_TASK", 1));
  return number("SLURM_GPUS_PER_NODE", number("SLURM_GPUS_ON_NODE", ceil_div(gpus, nodes())));
}

// A node's only task starts a rank for each of its GPUs, or in a job of one task may use them all itself.
void SlurmJob::give_size_to(Job& job) const {
  const std::int64_t tasks_per_node = ceil_div(tasks(), nodes());
  if (tasks() == 1) {
    job.devices = gpus_per_node();
  } else {
    job.gpus_per_node = tasks_per_node == 1 ? gpus_per_node() : std::min(tasks_per_node, gpus_per_node());
    job.world_size = tasks_per_node == 1 ? tasks() * job.gpus_per_node : tasks();
  }
  if (tasks_per_node > gpus_per_node()) {
    throw UsageError(fmt::format(
        "The Slurm job has {} tasks on a node with {} GPUs, and dryfit gives each task a GPU. Ask for as many of both.",
        tasks_per_node, gpus_per_node()));
  }
  validate(job);
}

Variables SlurmJob::variables() const {
  const std::int64_t per_node = ceil_div(tasks(), nodes());
  const auto on_each = [&](std::int64_t count) {
    return nodes() == 1 ? std::to_string(count) : fmt::format("{}(x{})", count, nodes());
  };
  const std::int64_t cpus = per_node * number("SLURM_CPUS_PER_TASK", 1);
  Variables all = asked_;
  const auto set = [&](std::initializer_list<const char*> names, const auto& value) {
    for (const char* name : names) all[name] = fmt::format("{}", value);
  };
  set({"SLURM_JOB_ID", "SLURM_JOBID"}, 1000);
  set({"SLURM_JOB_NUM_NODES", "SLURM_NNODES"}, nodes());
  set({"SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME", "SLURM_SUBMIT_HOST"}, "localhost");
  set({"SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"}, 0);
  set({"SLURM_TASKS_PER_NODE"}, on_each(per_node));
  set({"SLURM_CPUS_ON_NODE"}, cpus);
  set({"SLURM_JOB_CPUS_PER_NODE"}, on_each(cpus));
  set({"SLURM_GPUS_ON_NODE"}, gpus_per_node());
  set({"SLURM_SUBMIT_DIR"}, std::filesystem::current_path().string());
  if (all.contains("SLURM_NTASKS") || all.contains("SLURM_NTASKS_PER_NODE"))
    set({"SLURM_NTASKS", "SLURM_NPROCS"}, tasks());
  if (all.contains("SLURM_ARRAY_TASK_ID")) set({"SLURM_ARRAY_JOB_ID"}, 1000);
  return all;
}

std::string batch_script_text(const std::filesystem::path& file) {
  std::string text = read_text_file(file);
  text.find('\n') == std::string::npos ? void(std::ranges::replace(text, '\r', '\n')) : void(std::erase(text, '\r'));
  return text;
}

std::optional<SlurmJob> read_batch_script(const std::vector<std::string>& words) {
  const std::filesystem::path file = words.empty() ? "" : words[0];
  const std::string text = script_text(file);
  bool is_batch_script = !text.empty() && (file.extension() == ".sbatch" || file.extension() == ".slurm");
  if (!is_batch_script && text.find("#SBATCH") == std::string::npos) return std::nullopt;
  SlurmJob job({{"SLURM_JOB_NAME", file.filename()}});
  std::istringstream lines(batch_script_text(file));
  // Slurm reads them up to the first command.
  for (std::string line; std::getline(lines, line) && (trim(line).empty() || trim(line).starts_with('#'));) {
    if (!line.starts_with("#SBATCH")) continue;
    is_batch_script = true;
    std::istringstream options(line.substr(0, line.find('#', 1)).substr(std::string_view("#SBATCH").size()));
    const std::vector<std::string> rest = job.read({std::istream_iterator<std::string>(options), {}});
    if (rest == std::vector<std::string>{"hetjob"})
      throw UsageError("dryfit cannot run a Slurm job of unlike parts. Give it one part at a time.");
  }
  return is_batch_script ? std::optional(job) : std::nullopt;
}

Json plan_step(const std::vector<std::string>& words, const Variables& variables) {
  SlurmJob step(variables);
  const std::vector<std::string> program = step.read(words);
  if (program.empty()) throw UsageError("srun was given no command.");
  SlurmJob own;
  own.read(words);
  Variables asked = step.variables();
  // A step on fewer nodes has fewer tasks, and one with fewer tasks has fewer nodes.
  const Variables given = own.asked();
  const auto has = [&](const char* name) { return given.contains(name); };
  if (!has("SLURM_NTASKS") && (has("SLURM_JOB_NUM_NODES") || has("SLURM_NTASKS_PER_NODE"))) asked.erase("SLURM_NTASKS");
  step = SlurmJob(asked);
  Job job;
  step.give_size_to(job);
  asked = step.variables();
  const std::string tasks = std::to_string(step.tasks());
  for (const char* name : {"SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"}) asked[name] = tasks;
  asked.insert(
      {{"SLURM_STEP_ID", "0"}, {"SLURM_STEP_NODELIST", "localhost"}, {"SLURM_LAUNCH_NODE_IPADDR", "127.0.0.1"}});
  const bool is_bound = asked.contains("SLURM_GPUS_PER_TASK") && asked["SLURM_GPUS_PER_TASK"].ends_with('1') &&
                        (!asked.contains("SLURM_GPU_BIND") || asked["SLURM_GPU_BIND"] != "none");
  return {{"program", program},
          {"variables", asked},
          {"job", {{"world_size", job.world_size}, {"gpus_per_node", job.gpus_per_node}, {"devices", job.devices}}},
          {"ranks_per_task", job.world_size / step.tasks()},
          {"sees_one_card", is_bound}};
}

bool may_call_srun(const std::vector<std::string>& words, const std::string& search_path) {
  const auto names_it = [](const std::string& word) {
    return word.find("srun") != std::string::npos || script_text(word).find("srun") != std::string::npos;
  };
  const auto holds_it = [](const std::string& folder) { return ::access((folder + "/srun").c_str(), X_OK) == 0; };
  return std::ranges::any_of(words, names_it) || std::ranges::any_of(split(search_path, ':'), holds_it);
}

Variables cluster_programs(const std::string& python, bool is_batch_job) {
  Variables programs = {{"srun", fmt::format(R"(exec {} -m dryfit._agent.srun "$@")", shell_word(python))}};
  if (is_batch_job) {
    programs["scontrol"] = R"(case "$*" in show\ hostname*) yes localhost | head -n "$SLURM_NNODES" ;; esac)";
    programs["module"] = ":";
  }
  for (auto& [name, text] : programs) text = fmt::format("#!/bin/sh\n{}\n", text);
  return programs;
}

}  // namespace dryfit::command
