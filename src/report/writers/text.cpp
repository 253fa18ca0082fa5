#include "base/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "report/document.h"

namespace dryfit {
namespace {

constexpr std::size_t kScreenWidth = 110;
constexpr std::size_t kLongestName = 90;
constexpr double kBarWidth = 40;

std::size_t width_of(std::string_view text) { return text.size() - std::ranges::count_if(text, continues_character); }

/// Breaks a paragraph into lines, the first after `lead` and the others aligned with it.
std::string wrap(std::string_view lead, std::string_view paragraph) {
  if (paragraph.empty()) return "";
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

/// The part of a section's sheet that a terminal shows.
Sheet brief_sheet(const Section& section) {
  const Brief& brief = section.brief;
  Sheet sheet = section.sheet.filled_columns(brief.columns);
  const std::size_t count = std::min(sheet.rows.size(), brief.rows);
  Json rest = std::vector<Json>(sheet.columns.size());
  for (std::size_t index = 0; index < sheet.columns.size(); ++index) {
    const bool adds_up = std::ranges::count(brief.totals, sheet.columns[index].key) > 0;
    for (std::size_t row = 0; row < sheet.rows.size(); ++row) {
      Json& cell = sheet.rows[row][index];
      if (row >= count && adds_up && cell.is_number()) {
        rest[index] = cell.get<double>() + (rest[index].is_null() ? 0 : rest[index].get<double>());
      } else if (cell.is_string() && !brief.totals.empty()) {
        cell = shorten(cell.get<std::string>(), kLongestName);
      }
    }
  }
  const std::size_t left_out = sheet.rows.size() - count;
  sheet.rows.resize(count);
  if (left_out > 0 && !brief.totals.empty()) {
    rest[sheet.index_of(section.sheet.columns.front().key)] = fmt::format("{} more", left_out);
    sheet.rows.push_back(std::move(rest));
  }
  if (brief.bars) {
    sheet.columns.emplace_back();
    for (Json& row : sheet.rows) row.push_back(std::string(std::lround(kBarWidth * row.back().get<double>()), '#'));
  }
  return sheet;
}

std::string table_text(const Sheet& sheet, bool headed, std::string_view indent) {
  std::vector<std::string> lines(sheet.rows.size() + (headed ? 1 : 0), std::string(indent));
  for (std::size_t index = 0; index < sheet.columns.size(); ++index) {
    const Column& column = sheet.columns[index];
    std::vector<std::string> cells(headed ? 1 : 0, printable(column.title));
    for (const Json& row : sheet.rows) cells.push_back(printable(format_cell(row[index], column)));
    const std::size_t width = width_of(std::ranges::max(cells, {}, width_of));
    for (std::size_t row = 0; row < lines.size(); ++row) {
      const std::string padding(width - width_of(cells[row]), ' ');
      lines[row] += (column.unit == Unit::text ? cells[row] + padding : padding + cells[row]) + "  ";
    }
  }
  std::string text;
  for (const std::string& line : lines) text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  return text;
}

std::string item_text(const Item& item, std::size_t number) {
  std::string text = number > 0 ? "\n" + wrap(fmt::format("{:2}. ", number), item.text) : wrap("  - ", item.text);
  for (const std::string& detail : item.details) text += wrap("    ", detail);
  for (const std::string& line : item.code) text += (item.text.empty() ? "" : "    ") + printable(line) + '\n';
  return text;
}

std::string section_text(const Section& section) {
  const bool titled = section.brief.titled;
  std::string text = wrap("", titled ? section.title : "");
  for (const std::string& paragraph : section.lead) text += wrap(titled ? "  " : "", paragraph);
  const std::string_view indent = titled || !text.empty() ? "  " : "";
  if (!section.sheet.rows.empty()) text += table_text(brief_sheet(section), section.brief.headed, indent);
  if (!titled && !text.empty() && !section.remarks.empty()) text += '\n';
  for (const std::string& remark : section.remarks) text += wrap(titled ? indent : "", remark);
  std::size_t number = section.first_number;
  for (const Item& item : section.items) text += item_text(item, number > 0 ? number++ : 0);
  return text;
}

}  // namespace

std::string to_text(const Document& document) {
  std::vector<std::string> parts = {
      wrap("", document.title + (document.subtitle.empty() ? "" : ": ") + document.subtitle)};
  for (const std::string& detail : document.details) {
    const std::size_t second_word = detail.find_first_not_of(' ', detail.find(' '));
    parts.back() += wrap(detail.substr(0, second_word), detail.substr(second_word));
  }
  parts.emplace_back();
  for (const std::string& sentence : document.verdict) parts.back() += wrap("", sentence);
  for (const Section* section : document.sections_for(Shown::terminal)) parts.push_back(section_text(*section));
  parts.push_back(wrap("", document.footer));
  std::erase(parts, "");
  return join(parts, "\n");
}

}  // namespace dryfit
