#include "report/rank_summary.h"

#include "report/document.h"

namespace dryfit {
namespace {

Json summarize_ranks(const std::vector<std::string>& texts) {
  Json by_name = Json::object();
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    for (const Json& row : Json::parse(texts[rank])) {
      Json& worst = by_name[row.at("name").get<std::string>()];
      worst["name"] = row["name"];
      for (const auto& [figure, holder] :
           {std::pair("seconds", "slowest_rank"), std::pair("peak_bytes", "largest_rank")}) {
        if (worst.contains(figure) && row.at(figure) <= worst[figure]) continue;
        worst[holder] = rank;
        worst[figure] = row[figure];
      }
    }
  }
  Json rows = Json::array();
  for (const Json& row : by_name) rows.push_back(row);
  return rows;
}

}  // namespace

std::string pack(const std::vector<RankFigures>& figures) {
  Json rows = Json::array();
  for (const auto& [name, seconds, peak] : figures)
    rows.push_back({{"name", name}, {"seconds", seconds}, {"peak_bytes", peak}});
  return dump_json(rows);
}

std::string ranks_text(const std::vector<std::string>& messages) {
  Sheet sheet{{{"name"},
               {"slowest_rank", "slowest rank", Unit::count},
               {"seconds", "its step", Unit::seconds},
               {"largest_rank", "largest rank", Unit::count},
               {"peak_bytes", "its peak", Unit::bytes}}};
  for (const Json& row : summarize_ranks(messages)) {
    sheet.rows.push_back({row["name"], row["slowest_rank"], row["seconds"], row["largest_rank"], row["peak_bytes"]});
  }
  return to_text(Document{.sections = {{.sheet = std::move(sheet)}}});
}

std::string with_ranks_json(const std::string& report, const std::vector<std::string>& messages) {
  Json object = Json::parse(report);
  object["ranks"] = {{"world_size", messages.size()}, {"rows", summarize_ranks(messages)}};
  return dump_json(object);
}

}  // namespace dryfit
