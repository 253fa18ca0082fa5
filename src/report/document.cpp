#include "report/document.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <numeric>

#include "base/text.h"
#include "dryfit/units.h"
#include "report/csv.h"

namespace dryfit {
namespace {

std::string markdown_text(std::string_view text) {
  constexpr std::string_view kMarkup = "\\`*_[]<>|&~$#@";
  const std::string shown = printable(text);
  const auto is_word = [&](std::size_t at) {
    return at < shown.size() && std::isalnum(static_cast<unsigned char>(shown[at])) != 0;
  };
  std::string escaped;
  for (std::size_t at = 0; at < shown.size(); ++at) {
    const bool inside_word = shown[at] == '_' && is_word(at - 1) && is_word(at + 1);
    if (kMarkup.find(shown[at]) != std::string_view::npos && !inside_word) escaped += '\\';
    escaped += shown[at];
  }
  return escaped;
}

std::string markdown_table(const Sheet& whole) {
  constexpr std::size_t kMostRows = 20;
  const Sheet sheet = whole.cut_to(kMostRows);
  std::string text = "|";
  std::string rule = "|";
  for (const Column& column : sheet.columns) {
    text += fmt::format(" {} |", markdown_text(column.title));
    rule += column.unit == Unit::text ? "---|" : "--:|";
  }
  text += "\n" + rule + "\n";
  for (const Json& row : sheet.rows) {
    text += "|";
    for (std::size_t index = 0; index < sheet.columns.size(); ++index) {
      text += fmt::format(" {} |", markdown_text(format_cell(row[index], sheet.columns[index].unit)));
    }
    text += "\n";
  }
  if (sheet.rows.size() == whole.rows.size()) return text;
  return text + fmt::format("\nThese are {} of {} rows.\n", kMostRows, format_count(std::ssize(whole.rows)));
}

std::string csv_cell(const Json& cell) {
  if (!cell.is_string()) return cell.is_null() ? "" : cell.dump();
  return csv_text(cell.get_ref<const std::string&>());
}

}  // namespace

Sheet Sheet::cut_to(std::size_t count) const {
  std::vector<std::size_t> kept(rows.size());
  std::iota(kept.begin(), kept.end(), 0);
  if (ranked_by >= 0 && rows.size() > count) {
    std::ranges::stable_sort(kept,
                             [&](auto left, auto right) { return rows[right][ranked_by] < rows[left][ranked_by]; });
  }
  kept.resize(std::min(count, kept.size()));
  std::ranges::sort(kept);
  Sheet sheet{columns, {}, ranked_by};
  for (const std::size_t index : kept) sheet.rows.push_back(rows[index]);
  return sheet;
}

std::string format_byte_change(std::int64_t bytes) { return (bytes > 0 ? "+" : "") + format_bytes(bytes); }

std::string format_cell(const Json& cell, Unit unit) {
  if (cell.is_null()) return "";
  switch (unit) {
    case Unit::text:
      return cell;
    case Unit::count:
      return format_count(cell);
    case Unit::bytes:
      return format_bytes(cell);
    case Unit::byte_change:
      return format_byte_change(cell);
    case Unit::flops:
      return format_flops(cell);
    case Unit::seconds:
      return format_seconds(cell);
    case Unit::share:
      return fmt::format("{:.1f}%", 100 * cell.get<double>());
  }
  return "";
}

std::string to_markdown(const Document& document) {
  std::string text = fmt::format("# {}\n\n{}\n\n", markdown_text(document.title), markdown_text(document.subtitle));
  for (const std::string& sentence : document.verdict) {
    text += fmt::format("{0}{1}{0}\n\n", &sentence == document.verdict.data() ? "**" : "", markdown_text(sentence));
  }
  for (const Figure& figure : document.figures) {
    text += fmt::format("- {}: **{}**{}\n", figure.label, markdown_text(figure.value),
                        figure.detail.empty() ? "" : fmt::format(" ({})", markdown_text(figure.detail)));
  }
  for (const Section& section : document.sections) {
    if (section.sheet.rows.empty()) continue;
    text += fmt::format("\n## {}\n\n", markdown_text(section.title));
    if (!section.note.empty()) text += markdown_text(section.note) + "\n\n";
    text += markdown_table(section.sheet);
  }
  if (!document.notes.empty()) text += fmt::format("\n## {}\n\n", document.notes_title);
  for (const std::string& note : document.notes) text += fmt::format("- {}\n", markdown_text(note));
  return text + fmt::format("\n{}\n", markdown_text(document.footer));
}

std::string to_csv(const Document& document) {
  const Sheet& sheet = std::ranges::find(document.sections, document.main_section, &Section::id)->sheet;
  std::vector<std::string> cells;
  cells.reserve(sheet.columns.size());
  for (const Column& column : sheet.columns) cells.push_back(column.key);
  std::string text = csv_line(cells);
  for (const Json& row : sheet.rows) {
    std::ranges::transform(row, cells.begin(), csv_cell);
    text += csv_line(cells);
  }
  return text;
}

}  // namespace dryfit
