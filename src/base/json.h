#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace dryfit {

using Json = nlohmann::ordered_json;

/// The version of the objects that `--json` prints. Keys may be added within a version, never renamed.
inline constexpr int kJsonSchema = 1;

/// Parses a user's JSON. Failures name `origin`, the place and the cause.
Json parse_json(std::string_view text, std::string_view origin);
Json read_json(const std::filesystem::path& path);

/// Throws a Json::exception for a number that no saved result holds, so that converting or adding one cannot overflow.
void check_figures(const Json& value);

/// Invalid UTF-8 in a user's names is replaced rather than refused. A negative indent gives one line.
std::string dump_json(const Json& value, int indent = 2);

/// The library's message without its "[json.exception...]" prefix.
std::string describe(const Json::exception& error);

/// A whole number where the value is one, so that counts print without an exponent.
Json json_count(double value);

/// An object, in which a switch is `true`.
Json settings_json(const std::vector<std::pair<std::string, std::string>>& settings);

template <typename Value>
Json json_or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace dryfit
