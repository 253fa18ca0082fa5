#include <fmt/format.h>

#include <array>

#include "base/text.h"
#include "embedded/charts_js.h"
#include "embedded/page_css.h"
#include "embedded/page_js.h"
#include "embedded/tables_js.h"
#include "report/document.h"
#include "report/writers/plotly.h"

namespace dryfit {
namespace {

constexpr std::size_t kMostPageRows = 20000;

// The policy forbids every request, so the page behaves the same offline and can tell nobody what it holds.
constexpr std::string_view kPage = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<title>{title}</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<noscript><pre>{text}</pre></noscript>
<main></main>
<script id="report" type="application/json">{report}</script>
<!-- plotly.js, gzipped. Copyright Plotly, Inc., under the MIT license. -->
<script id="plotly" type="text/plain">{plotly}</script>
<script type="module">{tables}{charts}{page}</script>
</body>
</html>
)";

std::string replaced(std::string_view text, char letter, std::string_view by) { return join(split(text, letter), by); }

std::string html_text(std::string_view text) {
  return replaced(replaced(replaced(text, '&', "&amp;"), '<', "&lt;"), '"', "&quot;");
}

Json section_json(const Section& section) {
  const Sheet sheet = section.sheet.cut_to(kMostPageRows).filled_columns();
  Json columns = Json::array();
  for (const Column& column : sheet.columns) {
    columns.push_back({{"key", column.key}, {"title", column.title}, {"unit", column.unit}});
  }
  Json items = Json::array();
  for (const Item& item : section.items) items.push_back({item.text, item.details, join(item.code, "\n")});
  return {{"id", section.id},
          {"title", section.title},
          {"lead", section.lead},
          {"hint", section.hint},
          {"remarks", section.remarks},
          {"items", std::move(items)},
          {"firstNumber", section.first_number},
          {"half", section.half_width},
          {"withTable", section.with_table},
          {"columns", std::move(columns)},
          {"allRows", section.sheet.rows.size()},
          {"rows", sheet.rows},
          {"chart", section.chart}};
}

Json page_json(const Document& document) {
  constexpr std::array kToneNames = {"neutral", "good", "bad"};
  Json figures = Json::array();
  for (const Figure& figure : document.figures) figures.push_back({figure.label, figure.value, figure.detail});
  Json sections = Json::array();
  for (const Section* section : document.sections_for(Shown::page)) sections.push_back(section_json(*section));
  return {{"title", document.title},     {"subtitle", document.subtitle},
          {"details", document.details}, {"tone", kToneNames.at(static_cast<std::size_t>(document.tone))},
          {"verdict", document.verdict}, {"figures", std::move(figures)},
          {"footer", document.footer},   {"sections", std::move(sections)}};
}

}  // namespace

std::string to_html(const Document& document, std::string_view text) {
  // With no "<" in the data, no name can end its script.
  const std::string report = replaced(dump_json(page_json(document), -1), '<', "\\u003c");
  return fmt::format(kPage, fmt::arg("title", html_text(printable(document.title))),
                     fmt::arg("style", embedded::page_css), fmt::arg("text", html_text(text)),
                     fmt::arg("report", report), fmt::arg("plotly", packed_plotly()),
                     fmt::arg("tables", embedded::tables_js), fmt::arg("charts", embedded::charts_js),
                     fmt::arg("page", embedded::page_js));
}

std::string in_frame(std::string_view page) {
  return fmt::format(R"(<iframe title="dryfit report" sandbox="allow-scripts allow-downloads" )"
                     R"(style="width: 100%; height: 820px; border: 0; resize: vertical" srcdoc="{}"></iframe>)",
                     html_text(page));
}

}  // namespace dryfit
