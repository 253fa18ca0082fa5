#include <fmt/format.h>

#include "base/files.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/output.h"
#include "core/gpu/gpu_json.h"
#include "core/gpu/machine_gpu.h"

namespace dryfit::cli {
namespace {

class CalibrateCommand final : public Subcommand {
 public:
  void declare(Parser& parser) override {
    parser.output_option(
        "--save", "FILE.json", [this](const std::string& text) { file_ = text; },
        "Write the GPU file here, and not where --gpu auto finds it");
    parser.flag("--force", force_, "Replace the file if it exists");
    parser.flag("--json", json_, "Print the GPU file, and not a table");
  }

  int run() override {
    const std::filesystem::path usual = calibration_file(installed_gpu());
    const std::filesystem::path file = file_.empty() ? usual : file_;
    if (lower_case(file.extension().string()) != ".json")
      throw UsageError("--gpu knows a GPU file by its suffix. Give --save a name that ends in .json.");
    if (file == usual) prepare_folder(usual.parent_path(), "the calibration");
    check_writable(file, force_);
    const Calibration result = diverted(calibrate);
    const std::string contents = dump_json(gpu_to_json(result.gpu));
    write_file(file, contents + "\n", force_);
    print(json_ ? contents : to_text(result));
    tell(fmt::format("Saved {0}. Predict with {1}--gpu {0}.", shell_word(file.string()),
                     file == usual ? "--gpu auto here, and elsewhere with " : ""));
    return 0;
  }

 private:
  std::filesystem::path file_;
  bool force_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Subcommand> calibrate_command() { return std::make_unique<CalibrateCommand>(); }

}  // namespace dryfit::cli
