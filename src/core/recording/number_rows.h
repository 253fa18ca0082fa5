#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <string>
#include <string_view>
#include <vector>

#include "dryfit/error.h"

// A long table as one string, "1,2,3;4,5,6;". As JSON arrays, millions of events take ten times as long to read.
namespace dryfit::number_rows {

/// A whole-number or enumeration field of a row.
template <typename Row>
struct Column {
  std::string_view name;
  char* (*write)(const Row& row, char* first, char* last);
  std::from_chars_result (*read)(Row& row, const char* first, const char* last);
  bool (*is_default)(const Row& row);
};

template <typename Row, auto kField>
constexpr Column<Row> column(std::string_view name) {
  using Field = std::remove_cvref_t<decltype(Row().*kField)>;
  using Number = std::conditional_t<std::is_enum_v<Field>, std::uint8_t, Field>;
  return {name,
          [](const Row& row, char* first, char* last) {
            return std::to_chars(first, last, static_cast<Number>(row.*kField)).ptr;
          },
          [](Row& row, const char* first, const char* last) {
            Number number{};
            const std::from_chars_result result = std::from_chars(first, last, number);
            row.*kField = static_cast<Field>(number);
            return result;
          },
          [](const Row& row) { return row.*kField == Row().*kField; }};
}

struct Table {
  std::vector<std::string> columns;
  std::string rows;
};

/// Leaves out the columns, after the first, that hold only their default.
template <typename Row, std::size_t kCount>
Table write(const std::vector<Row>& rows, const std::array<Column<Row>, kCount>& all) {
  Table table;
  std::vector<Column<Row>> kept;
  for (const Column<Row>& each : all) {
    if (!kept.empty() && std::ranges::all_of(rows, each.is_default)) continue;
    kept.push_back(each);
    table.columns.emplace_back(each.name);
  }
  for (const Row& row : rows) {
    for (const Column<Row>& each : kept) {
      std::array<char, 24> digits{};
      table.rows.append(digits.data(), each.write(row, digits.begin(), digits.end())) += ',';
    }
    table.rows.back() = ';';
  }
  return table;
}

/// Skips the columns that it does not know. Those that `names` lack keep their defaults.
template <typename Row, std::size_t kCount>
std::vector<Row> read(std::string_view text, const std::vector<std::string>& names,
                      const std::array<Column<Row>, kCount>& known) {
  if (names.empty()) throw Error("a table has no columns");
  std::vector<const Column<Row>*> columns;
  for (const std::string& name : names) {
    const auto* found = std::ranges::find(known, name, &Column<Row>::name);
    columns.push_back(found == known.end() ? nullptr : found);
  }
  std::vector<Row> rows;
  rows.reserve(text.size() / 20);  // About a row's length.
  for (const char* next = text.begin(); next != text.end();) {
    Row& row = rows.emplace_back();
    for (const Column<Row>*& each : columns) {
      const auto [end, status] =
          each != nullptr ? each->read(row, next, text.end())
                          : std::from_chars_result{std::find_if(
                                next, text.end(), [](char letter) { return letter == ',' || letter == ';'; })};
      if (status != std::errc{} || end == text.end() || *end != (&each == &columns.back() ? ';' : ',')) {
        throw Error("a row of numbers is malformed");
      }
      next = end + 1;
    }
  }
  return rows;
}

}  // namespace dryfit::number_rows
