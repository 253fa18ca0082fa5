#include "cli/ranks.h"

#include <fmt/format.h>

namespace dryfit::cli {

Ranks::Ranks(Output& output, const std::string& command) : output_(output) {
  if (!launch_) return;
  const auto numbered = [&](std::filesystem::path path) {
    const std::string name = path.filename();
    const std::size_t dot = std::min(name.find('.', 1), name.size());
    return path.replace_filename(fmt::format("{}.rank{}{}", name.substr(0, dot), launch_->rank, name.substr(dot)));
  };
  output.save = numbered(output.save.empty() ? fmt::format("dryfit-{}.json", command) : output.save);
  for (auto& [format, file] : output.files) {
    if (file != "-") file = numbered(file);
  }
}

void Ranks::print_report(const AnyResult& result, const std::string& text,
                         const std::vector<RankFigures>& figures) const {
  if (!launch_) {
    output_.write(result, text);
    return;
  }
  const std::vector<std::string> messages = std::invoke(engine().gather, *launch_, pack(figures));
  if (launch_->rank == 0 && !output_.json) {
    output_.write(result, fmt::format("{}\nThat was rank 0, saved as {}. Over all {} ranks:\n{}", text,
                                      shell_word(output_.save), launch_->world_size, ranks_text(messages)));
    return;
  }
  output_.write_files(result);
  if (launch_->rank == 0) print(with_ranks_json(render(result, Format::json), messages));
}

}  // namespace dryfit::cli
