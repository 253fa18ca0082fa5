#include "dryfit/units.h"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <cmath>
#include <map>

#include "base/numbers.h"
#include "base/text.h"
#include "dryfit/error.h"

namespace dryfit {
namespace {

std::string three_digits(double value) {
  const double size = std::abs(value);
  return fmt::format("{:.{}f}", value, static_cast<int>(size < 99.95) + static_cast<int>(size < 9.995));
}

// Drops the thousands separators of the number that starts `text`. Each must have three digits after it, because "1,5"
// is more likely a decimal or a list than fifteen.
std::string ungrouped(std::string text) {
  std::size_t end = std::min(text.find_first_not_of("+-0123456789,_"), text.size());
  if (text.starts_with("0,")) return text;  // A decimal comma.
  for (; end > 4 && (text[end - 4] == ',' || text[end - 4] == '_'); end -= 4) text.erase(end - 4, 1);
  return text;
}

}  // namespace

std::int64_t parse_integer(std::string_view option, std::string_view text) {
  std::string digits = ungrouped(lower_case(trim(text)));
  const std::int64_t scale = digits.ends_with('k') ? kKiB : 1;
  if (scale > 1) digits.pop_back();
  std::int64_t number = 0;
  const auto [end, status] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (status == std::errc::result_out_of_range || __builtin_mul_overflow(number, scale, &number)) {
    throw UsageError(fmt::format("{} {} overflows a 64-bit size. Give a smaller number.", option, text));
  }
  if (status != std::errc{} || *end != '\0')
    throw UsageError(fmt::format("{} needs a whole number, but got '{}'.", option, text));
  return number;
}

std::int64_t parse_amount(std::string_view option, std::string_view text) {
  static const std::map<std::string, double, std::less<>> scales = {{"", 1},    {"k", 1e3}, {"m", 1e6},
                                                                    {"b", 1e9}, {"g", 1e9}, {"t", 1e12}};
  const std::string lower = ungrouped(lower_case(trim(text)));
  double number = 0;
  const auto [end, status] = std::from_chars(lower.data(), lower.data() + lower.size(), number);
  const auto scale = scales.find(trim(end));
  const double amount = status == std::errc{} && scale != scales.end() ? number * scale->second : 0;
  if (!(amount >= 1 && amount <= 1e18) || std::abs(amount - std::round(amount)) > 1e-12 * amount) {
    throw UsageError(fmt::format("{} needs a whole number from 1 to 1e18, such as 500M, 2B or 1.5e9, but got '{}'.",
                                 option, printable(text)));
  }
  return std::llround(amount);
}

double parse_real(std::string_view option, std::string_view text) {
  const std::string_view digits = trim(text);
  double number = 0;
  const auto [end, status] = std::from_chars(digits.begin(), digits.end(), number);
  if (status != std::errc{} || end != digits.end())
    throw UsageError(fmt::format("{} needs a number, but got '{}'.", option, text));
  return number;
}

std::optional<std::int64_t> parse_memory(std::string_view text) {
  // Cards are sold in binary gigabytes, but "GB" in a limit is taken at its word: the smaller, safer reading.
  static const std::map<std::string, double, std::less<>> units = {
      {"b", 1},      {"kb", 1e3},   {"mb", 1e6},     {"gb", 1e9}, {"tb", 1e12}, {"kib", kKiB},
      {"mib", kMiB}, {"gib", kGiB}, {"tib", 0x1p40}, {"m", kMiB}, {"g", kGiB},  {"t", 0x1p40}};
  const std::string lower = ungrouped(lower_case(trim(text)));
  if (lower == "unlimited") return std::nullopt;
  double number = 0;
  const auto [end, status] = std::from_chars(lower.data(), lower.data() + lower.size(), number);
  const auto unit = units.find(trim(end));
  if (status != std::errc{} || unit == units.end()) {
    throw UsageError(fmt::format("'{}' is not a memory size. Give a number and a unit, such as 24GiB, or 'unlimited'.",
                                 printable(text)));
  }
  const double bytes = number * unit->second;
  if (!std::isfinite(bytes) || bytes < 1 || bytes > 0x1p56) {
    throw UsageError(fmt::format("The memory size '{}' is out of range. Give one between 1 B and 65,536 TiB.", text));
  }
  return std::llround(bytes);
}

std::vector<std::int64_t> parse_shape(std::string_view text) {
  std::string list = lower_case(trim(text));
  if ((list.starts_with('(') && list.ends_with(')')) || (list.starts_with('[') && list.ends_with(']'))) {
    list = std::string(trim(list.substr(1, list.size() - 2)));
    if (list.ends_with(',')) list.pop_back();  // Python's (784,)
  }
  for (const std::string_view separator : {"×", "x", "*"}) {
    for (std::size_t at = list.find(separator); at != std::string::npos; at = list.find(separator)) {
      list.replace(at, separator.size(), ",");
    }
  }
  std::vector<std::int64_t> shape;
  for (const std::string& part : split(list, list.find(',') == std::string::npos ? ' ' : ',')) {
    const std::string_view digits = trim(part);
    std::int64_t size = 0;
    const auto [end, status] = std::from_chars(digits.begin(), digits.end(), size);
    if (status != std::errc{} || end != digits.end() || size < 1) {
      throw UsageError(fmt::format(
          "'{}' is not a shape. Give positive whole sizes without the batch, such as 3x224x224.", printable(text)));
    }
    shape.push_back(size);
  }
  return shape;
}

std::string format_count(std::int64_t count) {
  std::string digits = std::to_string(count);
  const std::ptrdiff_t first = count < 0 ? 1 : 0;
  for (std::ptrdiff_t at = std::ssize(digits) - 3; at > first; at -= 3) digits.insert(digits.begin() + at, ',');
  return digits;
}

std::string format_bytes(std::int64_t bytes) {
  const auto in = [&](std::int64_t unit) { return static_cast<double>(bytes) / static_cast<double>(unit); };
  const std::int64_t size = std::abs(bytes);
  if (size < kKiB) return format_count(bytes) + " B";
  if (size < kMiB) return three_digits(in(kKiB)) + " KiB";
  if (size < 100 * kMiB) return three_digits(in(kMiB)) + " MiB";
  if (size < 1000 * kGiB) return format_count(std::llround(in(kMiB))) + " MiB";
  return format_count(std::llround(in(kGiB))) + " GiB";
}

std::string format_flops(double flops) {
  constexpr std::array kPrefixes = {"", "k", "M", "G", "T", "P", "E"};
  std::size_t prefix = 0;
  for (; flops >= 999.5 && prefix + 1 < kPrefixes.size(); ++prefix) flops /= 1000;
  return fmt::format("{} {}FLOP", prefix == 0 ? fmt::format("{:.0f}", flops) : three_digits(flops), kPrefixes[prefix]);
}

std::string format_seconds(double seconds) {
  if (std::abs(seconds) < 1e-3) return three_digits(seconds * 1e6) + " us";
  if (std::abs(seconds) < 1) return three_digits(seconds * 1e3) + " ms";
  if (std::abs(seconds) < 1000) return three_digits(seconds) + " s";
  return std::abs(seconds) < 6000 ? three_digits(seconds / 60) + " min" : three_digits(seconds / 3600) + " h";
}

std::string format_shape(const std::vector<std::int64_t>& shape) {
  std::string text;
  for (const std::int64_t size : shape) text += (text.empty() ? "" : "x") + std::to_string(size);
  return shape.empty() ? "scalar" : text;
}

}  // namespace dryfit
