#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace dryfit::command {

/// The program to start, by its path, and its arguments. Throws UsageError if the words name nothing that can run.
std::vector<std::string> program_for(const std::vector<std::string>& words, const std::filesystem::path& python);

/// PATH, with Python's own folder first.
std::string search_path(const std::filesystem::path& python);

}  // namespace dryfit::command
