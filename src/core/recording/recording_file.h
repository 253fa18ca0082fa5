#pragma once

#include <string>
#include <string_view>

#include "base/json.h"
#include "dryfit/recording.h"

namespace dryfit {

std::string serialize(const Recording& recording);

/// A file that `--save` wrote, parsed once, whatever its kind. Failures name `origin` and the cause.
class SavedFile {
 public:
  SavedFile(std::string text, std::string_view origin);
  explicit SavedFile(const std::filesystem::path& path);
  SavedFile(const SavedFile&) = delete;
  SavedFile& operator=(const SavedFile&) = delete;

  /// "recording" for the format "dryfit-recording"; empty if the file is not dryfit's.
  [[nodiscard]] std::string kind() const;

  [[nodiscard]] const Json& json() const { return json_; }
  [[nodiscard]] const std::string& origin() const { return origin_; }

  /// Refuses a damaged, foreign or newer file.
  [[nodiscard]] Recording recording() const;

 private:
  std::string text_;
  std::string origin_;
  Json json_;
  std::string_view allocations_;  ///< The two long tables, in `text_` or in `json_`.
  std::string_view events_;
};

/// Throws Error unless every index is in range and every figure possible, so that analyses need no checks.
void validate(const Recording& recording);

}  // namespace dryfit
