#include "cli/command.h"
#include "cli/output.h"
#include "dryfit/gpu.h"

namespace dryfit::cli {
namespace {

class GpusCommand final : public Subcommand {
 public:
  void declare(Parser& parser) override {
    parser.arguments("NAME", names_, "Show only these", /*required=*/false);
    parser.flag("--brief", brief_, "Leave out the figures' sources");
    output_.declare_json(parser);
  }

  int run() override {
    std::vector<Gpu> table = names_.empty() ? gpus() : std::vector<Gpu>();
    for (const std::string& name : names_) table.push_back(find_gpu(name));
    print(output_.json ? to_json(table) : to_text(table, /*with_sources=*/!brief_));
    return 0;
  }

 private:
  std::vector<std::string> names_;
  bool brief_ = false;
  Output output_;
};

}  // namespace

std::unique_ptr<Subcommand> gpus_command() { return std::make_unique<GpusCommand>(); }

}  // namespace dryfit::cli
