#include "base/json.h"

#include <fmt/format.h>

#include <cmath>

#include "base/files.h"
#include "base/text.h"
#include "dryfit/error.h"
#include "dryfit/units.h"

namespace dryfit {
namespace {

constexpr std::size_t kDeepestJson = 100;
constexpr std::int64_t kMostJsonKeys =
    1000;  // Per object. Objects keep their order, so each new key searches them all.
constexpr std::int64_t kMostJsonValues = 20'000'000;

/// Which limit the text breaks, or nothing. This is far quicker than parsing, and allocates next to nothing.
std::string broken_limit(std::string_view text) {
  std::vector<std::int64_t> keys = {0};  // Of each open object or list.
  std::int64_t values = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '\\') ++at;
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    if (letter == '[' || letter == '{') keys.push_back(0);
    if ((letter == ']' || letter == '}') && keys.size() > 1) keys.pop_back();
    if (keys.size() > kDeepestJson + 1) return fmt::format("it nests deeper than the limit of {}", kDeepestJson);
    if (letter == ':' && keys.size() > 1 && ++keys.back() > kMostJsonKeys) {
      return fmt::format("an object has more keys than the limit of {}", format_count(kMostJsonKeys));
    }
    if ((letter == ',' || letter == '[' || letter == '{') && ++values > kMostJsonValues) {
      return fmt::format("it has more values than the limit of {}", format_count(kMostJsonValues));
    }
  }
  return "";
}

}  // namespace

Json parse_json(std::string_view text, std::string_view origin) {
  const auto failure = [&](std::string_view cause) {
    return Error(fmt::format("Cannot read {}: {}.", printable(origin), cause));
  };
  if (trim(text).empty()) throw failure("it is empty");
  if (const std::string limit = broken_limit(text); !limit.empty()) throw failure(limit);
  try {
    return Json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/false);
  } catch (const Json::exception& error) {
    throw failure(fmt::format("it is cut short or is not JSON ({})", describe(error)));
  }
}

Json read_json(const std::filesystem::path& path) { return parse_json(read_text_file(path), path.string()); }

Json settings_json(const std::vector<std::pair<std::string, std::string>>& settings) {
  Json object = Json::object();
  for (const auto& [name, value] : settings) object[name] = value.empty() ? Json(true) : Json(value);
  return object;
}

void check_figures(const Json& value) {
  if (value.is_number() && std::abs(value.get<double>()) > 0x1p56) {
    throw Json::other_error::create(0, "a number is out of range", nullptr);
  }
  if (!value.is_structured()) return;
  for (const auto& [key, part] : value.items()) {
    if (!key.starts_with("flops")) check_figures(part);  // Those stay doubles, and can be larger.
  }
}

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

std::string describe(const Json::exception& error) {
  constexpr std::size_t kLongestMessage = 160;
  std::string_view message = error.what();
  message.remove_prefix(message.find("] ") + 2);
  return printable(message.substr(0, std::min(message.find("; last read"), kLongestMessage)));
}

Json json_count(double value) {
  return std::abs(value) < 0x1p63 && value == std::floor(value) ? Json(static_cast<std::int64_t>(value)) : Json(value);
}

}  // namespace dryfit
