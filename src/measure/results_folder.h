#pragma once

#include <filesystem>
#include <string>

#include "dryfit/study.h"

namespace dryfit {

/// The files of --results-dir. They keep what earlier runs measured, also of other models and cases.
class ResultsFolder {
 public:
  /// Refuses results of another machine or other settings than those of `fresh`, unless `restart` replaces them.
  /// With an empty path, nothing is read or written.
  ResultsFolder(std::filesystem::path folder, const Study& fresh, bool restart);

  [[nodiscard]] const Study& stored() const { return stored_; }
  /// Refuses to go on if the stored figures under this name are those of a model with another fingerprint.
  void check_same_model(const std::string& name, const std::string& fingerprint) const;
  /// Merges `study` in, and rewrites the files. A skipped case never replaces a measured one.
  void store(const Study& study);

 private:
  std::filesystem::path folder_;
  Study stored_;
};

/// Adds the rows of `table` to a file with the same header, or starts that file.
void append_csv(const std::filesystem::path& path, const std::string& table);
void append_line(const std::filesystem::path& path, const std::string& line);

}  // namespace dryfit
