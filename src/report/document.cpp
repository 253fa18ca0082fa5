#include "report/document.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/text.h"
#include "dryfit/units.h"

namespace dryfit {

std::size_t Sheet::index_of(std::string_view key) const {
  return std::ranges::find(columns, key, &Column::key) - columns.begin();
}

Sheet Sheet::cut_to(std::size_t count) const {
  std::vector<std::size_t> kept(rows.size());
  std::iota(kept.begin(), kept.end(), 0);
  if (const std::size_t rank = index_of(ranked_by); !ranked_by.empty() && rows.size() > count) {
    std::ranges::stable_sort(kept, [&](auto left, auto right) { return rows[right][rank] < rows[left][rank]; });
  }
  kept.resize(std::min(count, kept.size()));
  std::ranges::sort(kept);
  Sheet sheet{columns, {}, ranked_by};
  for (const std::size_t index : kept) sheet.rows.push_back(rows[index]);
  return sheet;
}

Sheet Sheet::filled_columns(const std::vector<std::string>& keys) const {
  Sheet sheet{{}, std::vector<Json>(rows.size(), Json::array())};
  for (std::size_t place = 0; place < (keys.empty() ? columns.size() : keys.size()); ++place) {
    const std::size_t index = keys.empty() ? place : index_of(keys[place]);
    const auto cell = [&](const Json& row) { return index < row.size() ? row[index] : Json(); };
    if (std::ranges::all_of(rows, &Json::is_null, cell)) continue;
    sheet.columns.push_back(columns[index]);
    for (std::size_t row = 0; row < rows.size(); ++row) sheet.rows[row].push_back(cell(rows[row]));
  }
  return sheet;
}

std::vector<const Section*> Document::sections_for(Shown place) const {
  std::vector<const Section*> shown;
  for (const Section& section : sections) {
    const bool has_words = !section.lead.empty() || !section.remarks.empty() || !section.items.empty();
    const bool has_data = section.sheet.columns.empty() ? !section.chart.is_null() : !section.sheet.rows.empty();
    if ((has_words || has_data) && (section.shown == place || section.shown == Shown::everywhere)) {
      shown.push_back(&section);
    }
  }
  return shown;
}

Section list_section(const std::vector<std::string>& entries, std::string title) {
  Section section{.id = title == "Assumptions" ? "notes" : "", .title = std::move(title)};
  for (const std::string& entry : entries) section.items.push_back({entry});
  return section;
}

std::string format_cell(const Json& cell, const Column& column) {
  if (cell.is_null() || (column.hides_zero && cell == 0)) return "";
  switch (cell.is_string() ? Unit::text : column.unit) {
    case Unit::text:
      return cell;
    case Unit::count:
      return format_count(cell);
    case Unit::bytes:
      return format_bytes(cell);
    case Unit::byte_change:
      return (cell > 0 ? "+" : "") + format_bytes(cell);
    case Unit::flops:
      return format_flops(cell);
    case Unit::flop_rate:
      return format_flops(cell) + "/s";
    case Unit::seconds:
      return format_seconds(cell);
    case Unit::spread:
      return "± " + format_seconds(cell);
    case Unit::share:
      return percent(cell, 1);
    case Unit::ratio:
      return fmt::format("{:.2f}", cell.get<double>());
    case Unit::rate:
      return format_rate(cell);
  }
  return "";
}

std::string percent(double part, double whole) { return whole == 0 ? "" : fmt::format("{:.0f}%", 100 * part / whole); }

std::string format_rate(double rate) {
  return rate < 100 ? fmt::format("{:.3g}", rate) : format_count(std::llround(rate));
}

std::string shorten(std::string_view name, std::size_t width) {
  if (name.size() <= width) return std::string(name);
  name.remove_prefix(name.size() - width + 3);
  while (!name.empty() && continues_character(name.front())) name.remove_prefix(1);
  return "..." + std::string(name);
}

}  // namespace dryfit
