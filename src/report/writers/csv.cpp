#include <fmt/format.h>
#include "base/text.h"
#include "report/document.h"

namespace dryfit {
namespace {

std::string csv_cell(const Json& cell, Unit unit) {
  if (cell.is_number()) return cell.is_number_float() ? fmt::to_string(cell.get<double>()) : cell.dump();
  if (cell.is_null() || unit != Unit::text) return "";
  std::string text = printable(cell.get<std::string>());
  // An apostrophe keeps a spreadsheet from running a user's text as a formula.
  if (trim(text).find_first_of("=+-@") == 0) text.insert(0, "'");
  return text.find_first_of(",;\"") == std::string::npos ? text : '"' + join(split(text, '"'), "\"\"") + '"';
}

}  // namespace

std::string to_csv(const Sheet& sheet) {
  std::vector<std::string> cells(sheet.columns.size());
  std::ranges::transform(sheet.columns, cells.begin(), &Column::key);
  std::string text = join(cells, ",") + '\n';
  for (const Json& row : sheet.rows) {
    for (std::size_t index = 0; index < cells.size(); ++index) {
      cells[index] = index < row.size() ? csv_cell(row[index], sheet.columns[index].unit) : "";
    }
    text += join(cells, ",") + '\n';
  }
  return text;
}

}  // namespace dryfit
