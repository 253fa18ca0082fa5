#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/json.h"
#include "dryfit/report.h"

// What a result has to show, apart from how. The page, Markdown and CSV are each written once, from this.
namespace dryfit {

enum class Unit : std::uint8_t { text, count, bytes, byte_change, flops, seconds, share };

struct Column {
  std::string key;  ///< For CSV, with the unit in it.
  std::string title;
  Unit unit = Unit::text;
};

struct Sheet {
  std::vector<Column> columns;
  std::vector<Json> rows;  ///< Each a list with one cell per column. A null cell is empty.
  int ranked_by = -1;      ///< The column whose largest rows stay when the sheet is cut; else the first rows do.

  /// At most `count` rows, in their order.
  [[nodiscard]] Sheet cut_to(std::size_t count) const;
};

struct Section {
  std::string id;
  std::string title;
  std::string note;
  Sheet sheet;
  Json chart;              ///< Its "kind" names a function of page/charts.js. Null for none.
  bool with_table = true;  ///< False where the page's chart says all that the sheet does.
  bool half_width = false;
};

struct Figure {
  std::string label;
  std::string value;
  std::string detail;
};

struct Document {
  enum class Tone : std::uint8_t { neutral, good, bad };

  std::string title;
  std::string subtitle;
  Tone tone = Tone::neutral;
  std::vector<std::string> verdict;
  std::vector<Figure> figures;
  std::vector<Section> sections;
  std::string main_section;  ///< The id of the one that CSV holds.
  std::string notes_title = "Assumptions";
  std::vector<std::string> notes;
  std::string footer;
};

/// The chart of a sheet's first column as names and its column `values` as lengths.
inline Json bar_chart(int values) { return {{"kind", "bars"}, {"values", values}}; }

/// "+512 MiB"
std::string format_byte_change(std::int64_t bytes);
std::string format_cell(const Json& cell, Unit unit);

Document document_of(const Estimate& estimate);
Document document_of(const Comparison& comparison);
Document document_of(const Study& study);
Document document_of(const Profile& profile);
Document document_of(const OperatorReport& report);

/// `text` is shown where scripts are off.
std::string to_html(const Document& document, std::string_view text);
std::string in_frame(std::string_view page);
std::string to_markdown(const Document& document);
std::string to_csv(const Document& document);

}  // namespace dryfit
