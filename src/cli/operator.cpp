#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "cli/command.h"
#include "cli/output.h"
#include "dryfit/operator_report.h"

namespace dryfit::cli {
namespace {

// "1,000,000" is one size, since only a thousands group starts with a zero, and "10,2000" is two. "16,384" is either.
void add_sizes(std::vector<std::int64_t>& sizes, const std::string& word) {
  const std::vector<std::string> parts = split(word, ',');
  const bool grouped = std::ranges::any_of(parts, [](const std::string& part) { return part.starts_with('0'); });
  const auto is_group = [](const std::string& part) {
    return part.size() == 3 && part.find_first_not_of("0123456789") == std::string::npos;
  };
  if (!grouped && parts.size() > 1 && !parts[0].empty() && parts[0].size() <= 3 &&
      std::all_of(parts.begin() + 1, parts.end(), is_group)) {
    throw UsageError(fmt::format("--size {} could be one size or several. Write --size {}, or --size {}.", word,
                                 join(parts, ""), join(parts, " ")));
  }
  for (const std::string& part : grouped ? std::vector{word} : parts) sizes.push_back(parse_integer("--size", part));
}

class OperatorCommand final : public Subcommand {
 public:
  void declare(Parser& parser) override {
    parser.argument(
        "KIND", kind_,
        "dense, positive-definite, triangular, diagonal, tridiagonal, block-diagonal, low-rank, function, sum, "
        "product, scaled, transposed, sparse or FILE.py:FUNCTION");
    parser.arguments("--size", sizes_, "The number of unknowns; several give a scaling table");
    parser.option("--method", "NAME", options_.method, "mv or inv (default mv)");
    parser.option("--dtype", "NAME", options_.dtype,
                  "float32, float64, float16, bfloat16, complex64 or complex128 (default float32)");
    parser.option("--solver", "NAME", options_.solver, "auto, lu, cholesky, cg or gmres (default: by the structure)");
    parser.option(
        "--rtol", "X", [this](const std::string& text) { options_.rtol = parse_real("--rtol", text); },
        "Where cg and gmres stop (default 1e-5, or 1e-10 in float64)");
    parser.option("--max-iterations", options_.max_iterations, "Where cg and gmres give up (default 10,000)");
    parser.flag("--no-timing", no_timing_, "Work out the memory only; nothing is computed");
    parser.option("--samples", options_.samples, "Timed calls (default 100, or as few as 3 if they are slow)");
    parser.option("--device", "NAME", options_.device, "Where to measure time: cpu or cuda (default cpu)");
    parser.option("--gpu", "NAME", options_.gpu, fmt::format("The GPU to size for (default {})", kDefaultGpu));
    output_.declare_formats(parser);
    output_.declare_save(parser, "the result");
  }

  int run() override {
    for (const std::string& word : sizes_) add_sizes(options_.sizes, word);
    options_.timing = !no_timing_;
    output_.check();
    const OperatorReport report = diverted([&] { return engine().analyze_operator(kind_, options_); });
    if (!output_.save.empty()) report.save(output_.save, output_.force);
    output_.write(report, to_text(report));
    return 0;
  }

 private:
  std::string kind_;
  std::vector<std::string> sizes_;
  bool no_timing_ = false;
  OperatorOptions options_;
  Output output_;
};

}  // namespace

std::unique_ptr<Subcommand> operator_command() { return std::make_unique<OperatorCommand>(); }

}  // namespace dryfit::cli
