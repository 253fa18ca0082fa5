#include "command/command_line.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>

#include "base/text.h"
#include "command/slurm.h"
#include "dryfit/error.h"

namespace dryfit::command {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

// These have a service or another machine start the work, where no sandbox of ours reaches.
constexpr std::array kRemoteStarters{"sbatch", "srun", "salloc", "qsub", "bsub", "ssh", "pdsh", "docker", "kubectl"};

Words joined(Words first, const Words& rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

bool is_program(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && ::access(path.c_str(), X_OK) == 0;
}

std::string find_program(const std::string& name, const fs::path& python) {
  if (std::ranges::find(kRemoteStarters, name) != kRemoteStarters.end()) {
    throw UsageError(fmt::format("{} starts its work out of dryfit's reach. Give the command that it would run{}.",
                                 name, name == "sbatch" ? ", or the job's file alone" : ""));
  }
  for (const std::string& folder : split(search_path(python), ':')) {
    if (const fs::path path = fs::path(folder) / name; is_program(path)) return fs::absolute(path);
  }
  if (name == "python" || name == "python3") return python;
  throw UsageError(fmt::format("There is no script or program {}. Check the path, or install it.", printable(name)));
}

/// What must come before a file's name to run it.
Words interpreter_of(const fs::path& file, const fs::path& python) {
  if (file.extension() == ".ipynb") return {python, "-m", "dryfit._agent.notebook"};
  std::array<char, 256> start{};
  std::ifstream(file).read(start.data(), start.size() - 1);
  const std::string line(first_line(start.data()));
  if (line.starts_with("\177ELF")) return {};
  if (file.extension() != ".py" && line.starts_with("#!") && line.find("python") == std::string::npos) {
    std::istringstream words(line.substr(2));
    return {std::istream_iterator<std::string>(words), {}};
  }
  return {file.extension() == ".sh" ? find_program("bash", python) : python.string()};
}

/// Slurm runs a copy of the file too. A login shell would put the cluster's own srun before ours.
Words batch_program(const Words& words, const fs::path& python) {
  const std::string text = batch_script_text(words[0]);
  const std::string first(first_line(text));
  if (first.starts_with("#!") && first.find("python") != std::string::npos) return joined({python}, words);
  std::istringstream given(first.starts_with("#!") ? first.substr(2) : find_program("bash", python));
  Words shell = {std::istream_iterator<std::string>(given), {}};
  std::erase_if(shell, [](const std::string& word) { return word == "-l" || word == "--login"; });
  return joined(joined(shell, {"-c", text}), words);
}

}  // namespace

std::string search_path(const fs::path& python) {
  const char* const path = std::getenv("PATH");
  return fmt::format("{}:{}", python.parent_path().string(), path == nullptr ? "/usr/bin:/bin" : path);
}

Words program_for(const Words& words, const fs::path& python) {
  if (words.empty() || (words[0] == "-m" && words.size() < 2)) {
    throw UsageError("Name a script or a command: dryfit run [OPTIONS] SCRIPT [ARGS], -m MODULE [ARGS], or COMMAND...");
  }
  const fs::path first = words[0];
  std::error_code ignored;
  if (first == "-m" || fs::exists(first / "__main__.py", ignored)) return joined({python}, words);
  if (first.extension() != ".py" && read_batch_script(words)) return batch_program(words, python);
  if (fs::is_regular_file(first, ignored)) return joined(interpreter_of(first, python), words);
  // As in a shell, NAME=VALUE may come first.
  if (words[0].find('=') != std::string::npos && words.size() > 1) {
    return joined({find_program("env", python), words[0]}, program_for({words.begin() + 1, words.end()}, python));
  }
  return joined({find_program(words[0], python)}, {words.begin() + 1, words.end()});
}

}  // namespace dryfit::command
