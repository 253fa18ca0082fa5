#include "base/text.h"
#include "cli/command.h"
#include "cli/output.h"
#include "search/searches.h"

namespace dryfit::cli {
namespace {

class FitCommand final : public Command {
 public:
  void declare(Parser& parser) override {
    parser.arguments("MODEL", models_, kModelForms, /*required=*/false);
    parser.after_dashes("COMMAND", command_,
                        "in place of MODEL, a launch line as for run, with {batch} or {seq} where the size goes");
    parser.option("--vary", "batch|seq|world-size", vary_,
                  "The size to search for (default batch). With --batch alone, fit gives the ways to make that batch "
                  "fit. --gpu all gives a table over GPUs");
    parser.option(
        "--look-ahead", "SECONDS", [this](const std::string& text) { look_ahead_ = parse_real("--look-ahead", text); },
        "With a COMMAND: as for run");
    parser.option(
        "--network", "reads|open|none", [this](const std::string& text) { network_ = parse_network(text); },
        kNetworkHelp);
    declare_cheapest(parser);
    parser.options(CommandName::fit, options_);
    output_.declare_formats(parser);
  }

  int run() override {
    output_.check(prices_ ? std::vector{*prices_} : std::vector<std::string>());
    if (!cheapest_ && (prices_ || search_.tokens || search_.samples || search_.max_gpus))
      throw UsageError("--prices, --tokens, --samples and --max-gpus belong to --cheapest. Add that, or drop them.");
    const bool names_a_model = command_.size() == 1 && command_[0].find('{') == std::string::npos;
    if (names_a_model) models_.push_back(std::exchange(command_, {})[0]);
    if (models_.size() + (command_.empty() ? 0 : 1) != 1)
      throw UsageError(
          "fit takes one MODEL, or a command after --, as in: dryfit fit -- train.py --batch-size {batch}");
    if (!command_.empty()) return fit_the_command();
    if (look_ahead_) throw UsageError("--look-ahead applies to a command after --. Drop it for a MODEL.");
    const std::string& model = models_[0];
    if (cheapest_) return list_by_cost(model);
    const Options& options = options_.values;
    const FitGoal goal = choose_goal(vary_, options_.given.contains("batch"), options_.given.contains("seq"));
    if (lower_case(options.gpu) == "all") {
      const auto show = [](const Fit& fit) { tell(printable(to_line(fit))); };
      write(diverted([&] { return engine().fit_on_every_gpu(*engine().find_workload(model), options, goal, show); }));
    } else {
      write(diverted([&] { return engine().fit(model, options, goal); }));
    }
    return 0;
  }

 private:
  void declare_cheapest(Parser& parser) {
    parser.flag(
        "--cheapest", cheapest_,
        "List set-ups by cost: cards, their number, sharding, tensor parallelism, checkpointing and micro-batch. "
        "--batch is then the whole batch");
    parser.option("--prices", "FILE", prices_,
                  "With --cheapest: a CSV of cards and prices an hour (default: rank all cards by GPU-hours)");
    parser.option(
        "--tokens", "N", [this](const std::string& text) { search_.tokens = parse_amount("--tokens", text); },
        "With --cheapest: the tokens to train on, such as 500M or 2e9 (default 1B)");
    parser.option(
        "--samples", "N", [this](const std::string& text) { search_.samples = parse_amount("--samples", text); },
        "The same in samples (default 1M, for a model that takes no tokens)");
    parser.option("--max-gpus", search_.max_gpus,
                  "With --cheapest: the most GPUs (default 64, or more if the model needs them)");
  }

  int list_by_cost(const std::string& model) {
    if (!vary_.empty()) throw UsageError("--cheapest varies the batch and the GPUs by itself. Drop --vary.");
    if (prices_) search_.prices = load_prices(*prices_);
    search_.keeps_gpu = options_.given.contains("gpu") && lower_case(options_.values.gpu) != "all";
    search_.keeps_world_size = options_.given.contains("world-size");
    search_.keeps_batch = options_.given.contains("batch");
    search_.on_found = [](const SetUp& set_up) { tell(printable(to_text(set_up))); };
    write(diverted([&] { return engine().find_cheapest(model, options_.values, search_); }));
    return 0;
  }

  [[nodiscard]] int fit_the_command() const {
    const Options& device = options_.values;
    for (const Option& option : option_table()) {
      if (options_.given.contains(option.name) && !option.commands.contains(CommandName::run))
        throw UsageError(option.flag() + " applies to a MODEL. Give a command its own options after the --.");
    }
    if (cheapest_)
      throw UsageError("--cheapest applies to a MODEL, because dryfit cannot change how a command shards.");
    if (!vary_.empty()) throw UsageError("--vary applies to a MODEL. In a command, {batch} or {seq} says what varies.");
    if (lower_case(device.gpu) == "all")
      throw UsageError("--gpu all applies to a MODEL. Name one card, or see the smallest card that run reports.");
    RunOptions how{
        .device = {.gpu = device.gpu, .memory = device.memory, .allocator = device.allocator, .job = device.job},
        .as_torchrun = options_.given.contains("world-size"),
        .network = network_};
    how.look_ahead_seconds = look_ahead_.value_or(how.look_ahead_seconds);
    write(diverted(
        [&] { return fit_launch_line(command_, how, [](const std::string& line) { tell(printable(line)); }); }));
    return 0;
  }

  void write(const AnyResult& result) const { output_.write(result, render(result, Format::text)); }

  std::vector<std::string> models_;
  std::vector<std::string> command_;
  std::optional<double> look_ahead_;
  Network network_ = Network::reads;
  std::string vary_;
  bool cheapest_ = false;
  std::optional<std::string> prices_;
  CheapestOptions search_;
  GivenOptions options_;
  Output output_;
};

}  // namespace

std::unique_ptr<Command> fit_command() { return std::make_unique<FitCommand>(); }

}  // namespace dryfit::cli
