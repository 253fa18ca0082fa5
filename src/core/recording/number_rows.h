#pragma once

#include <array>
#include <charconv>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "dryfit/error.h"

// A long table as one string, "1,2,3;4,5,6;". As JSON arrays, millions of events take ten times as long to read.
// `columns(row, visit)` calls `visit` with each whole-number or enumeration field of a row.
namespace dryfit::number_rows {

template <typename Field>
using Number = std::conditional_t<std::is_enum_v<Field>, std::uint8_t, Field>;

template <typename Row, typename Columns>
std::string write(const std::vector<Row>& rows, const Columns& columns) {
  std::string text;
  for (const Row& row : rows) {
    columns(row, [&]<typename Field>(const Field& field) {
      std::array<char, 24> digits{};
      text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), static_cast<Number<Field>>(field)).ptr);
      text += ',';
    });
    text.back() = ';';
  }
  return text;
}

template <typename Row, typename Columns>
std::vector<Row> read(std::string_view text, const Columns& columns) {
  std::vector<Row> rows;
  rows.reserve(text.size() / 24);  // About a row's length.
  while (!text.empty()) {
    char separator = ',';
    columns(rows.emplace_back(), [&]<typename Field>(Field& field) {
      Number<Field> number{};
      const auto [end, status] = std::from_chars(text.begin(), text.end(), number);
      if (separator != ',' || status != std::errc{} || end == text.end()) throw Error("a row of numbers is malformed");
      separator = *end;
      field = static_cast<Field>(number);
      text.remove_prefix(end + 1 - text.begin());
    });
    if (separator != ';') throw Error("a row of numbers is too long");
  }
  return rows;
}

}  // namespace dryfit::number_rows
