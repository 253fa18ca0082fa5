#include <fmt/format.h>
#include <cctype>
#include "base/text.h"
#include "dryfit/units.h"
#include "report/document.h"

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
  const Sheet sheet = whole.cut_to(kMostRows).filled_columns();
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
      text += fmt::format(" {} |", markdown_text(format_cell(row[index], sheet.columns[index])));
    }
    text += "\n";
  }
  if (sheet.rows.size() == whole.rows.size()) return text;
  return text + fmt::format("\nThese are {} of {} rows.\n", kMostRows, format_count(std::ssize(whole.rows)));
}

std::string markdown_item(const Item& item, std::size_t number) {
  const std::string marker = number > 0 ? fmt::format("{}. ", number) : "- ";
  const std::string indent(item.text.empty() ? 0 : marker.size(), ' ');
  std::string text = item.text.empty() ? "" : marker + markdown_text(item.text) + "\n";
  for (const std::string& detail : item.details) text += "\n" + indent + markdown_text(detail) + "\n";
  if (!item.text.empty() && !item.code.empty()) text += "\n";
  // Indented code has no fence that a user's text could close.
  for (const std::string& line : item.code) text += indent + "    " + printable(line) + "\n";
  return text;
}

}  // namespace

std::string to_markdown(const Document& document) {
  std::vector<std::string> blocks = {document.title.empty() ? "" : "# " + markdown_text(document.title) + "\n"};
  const auto add = [&](const std::string& paragraph, std::string_view emphasis = "") {
    if (!paragraph.empty()) blocks.push_back(fmt::format("{0}{1}{0}\n", emphasis, markdown_text(paragraph)));
  };
  add(document.subtitle);
  for (const std::string& detail : document.details) add(detail);
  for (const std::string& sentence : document.verdict) add(sentence, &sentence == document.verdict.data() ? "**" : "");
  blocks.emplace_back();
  for (const Figure& figure : document.figures) {
    blocks.back() += fmt::format("- {}: **{}**{}\n", figure.label, markdown_text(figure.value),
                                 figure.detail.empty() ? "" : fmt::format(" ({})", markdown_text(figure.detail)));
  }
  for (const Section* section : document.sections_for(Shown::page)) {
    if (section->sheet.rows.empty() && !section->chart.is_null()) continue;
    blocks.push_back("## " + markdown_text(section->title) + "\n");
    for (const std::string& paragraph : section->lead) add(paragraph);
    add(section->hint);
    if (!section->sheet.rows.empty()) blocks.push_back(markdown_table(section->sheet));
    for (const std::string& remark : section->remarks) add(remark);
    blocks.emplace_back();
    std::size_t number = section->first_number;
    for (const Item& item : section->items) blocks.back() += markdown_item(item, number > 0 ? number++ : 0);
  }
  add(document.footer);
  std::erase(blocks, "");
  return join(blocks, "\n");
}

}  // namespace dryfit
