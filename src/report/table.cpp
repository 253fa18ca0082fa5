#include "report/table.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"

namespace dryfit {
namespace {

constexpr std::size_t kScreenWidth = 110;

bool continues_character(char byte) { return (static_cast<unsigned char>(byte) & 0xc0U) == 0x80; }

std::size_t width_of(std::string_view text) { return text.size() - std::ranges::count_if(text, continues_character); }

}  // namespace

std::string Table::text(std::string_view indent) const {
  std::vector<std::vector<std::string>> rows = rows_;
  std::vector<std::size_t> widths(alignment_.size());
  for (auto& row : rows) {
    row.resize(widths.size());
    for (std::size_t column = 0; column < widths.size(); ++column) {
      row[column] = printable(row[column]);
      widths[column] = std::max(widths[column], width_of(row[column]));
    }
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line(indent);
    for (std::size_t column = 0; column < widths.size(); ++column) {
      const std::string padding(widths[column] - width_of(row[column]), ' ');
      line += (alignment_[column] == 'r' ? padding + row[column] : row[column] + padding) + "  ";
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

std::string wrap(std::string_view lead, std::string_view paragraph) {
  std::string text;
  std::string line(lead);
  for (const std::string& word : split(printable(paragraph), ' ')) {
    if (line.size() > lead.size() && width_of(line) + width_of(word) >= kScreenWidth) {
      text += line + '\n';
      line.assign(lead.size(), ' ');
    }
    line += (line.size() > lead.size() ? " " : "") + word;
  }
  return text + line + '\n';
}

std::string assumptions_text(const std::vector<std::string>& assumptions) {
  std::string text = assumptions.empty() ? "" : "\nAssumptions\n";
  for (const std::string& assumption : assumptions) text += wrap("  - ", assumption);
  return text;
}

std::string shorten(std::string_view name, std::size_t width) {
  if (name.size() <= width) return std::string(name);
  name.remove_prefix(name.size() - width + 3);
  while (!name.empty() && continues_character(name.front())) name.remove_prefix(1);
  return "..." + std::string(name);
}

std::string percent(double part, double whole) { return whole == 0 ? "" : fmt::format("{:.0f}%", 100 * part / whole); }

}  // namespace dryfit
