#include "report/csv.h"

#include "base/text.h"

namespace dryfit {

std::string csv_text(std::string_view text) {
  std::string cell = printable(text);
  if (trim(cell).find_first_of("=+-@") == 0) cell.insert(0, "'");
  if (cell.find_first_of(",;\"") == std::string::npos) return cell;
  return '"' + join(split(cell, '"'), "\"\"") + '"';
}

std::string csv_line(const std::vector<std::string>& cells) { return join(cells, ",") + '\n'; }

}  // namespace dryfit
