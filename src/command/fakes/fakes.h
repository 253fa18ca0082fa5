#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/json.h"
#include "sandbox/forms.h"

// The made-up data and weights of --fake. docs/reference/fake.md describes their files.
namespace dryfit::command {

struct Fake {
  std::filesystem::path path;  ///< Absolute, and free of links.
  std::string typed_path;
  std::string kind;
  std::int64_t count = 1000;
  std::int64_t tokens = 512;  ///< Of a row or a document.
  std::int64_t classes = 10;
  std::vector<std::int64_t> size = {3, 224, 224};
  std::string suffix = "jpg";
  std::string dtype = "uint16";

  /// Whether `path` names one file, and no folder.
  [[nodiscard]] bool is_file() const;
  /// The file whose suffix says the format.
  [[nodiscard]] std::string format() const { return is_file() ? path.extension().string().substr(1) : ""; }
  /// Where the command finds it. Tokens also get an index.
  [[nodiscard]] std::vector<std::filesystem::path> places() const;
  [[nodiscard]] std::string description() const;
};

/// Each is PATH=KIND[:NAME=VALUE,...]. Throws UsageError for one that is wrong, or that would hide real files.
std::vector<Fake> parse_fakes(const std::vector<std::string>& texts);

/// For dryfit/_agent/fakes.py, which writes the files of weights.
Json describe_fakes(const std::vector<Fake>& fakes);

/// Makes them in `folder`, and returns the links that lead there.
sandbox::Offered make_fakes(const std::vector<Fake>& fakes, const std::filesystem::path& folder);

}  // namespace dryfit::command
