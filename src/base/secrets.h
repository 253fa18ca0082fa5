#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace dryfit {

/// Keeps the tokens, passwords and keys of a command and its environment out of what dryfit reports and saves.
class Secrets {
 public:
  Secrets(const std::vector<std::string>& words, const std::map<std::string, std::string>& variables);

  /// The command as one line. Each secret is "***".
  [[nodiscard]] const std::string& command() const { return command_; }
  /// Hides the secrets that are known, wherever they are in the text.
  [[nodiscard]] std::string hide(std::string text) const;
  /// Also hides whatever looks like one, as a webhook's path does.
  [[nodiscard]] std::string hide_likely(std::string_view text) const;

 private:
  struct LongestFirst {
    bool operator()(const std::string& one, const std::string& other) const {
      return one.size() != other.size() ? one.size() > other.size() : one < other;
    }
  };

  std::set<std::string, LongestFirst> known_;
  std::string command_;
};

}  // namespace dryfit
