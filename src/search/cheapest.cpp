#include <fmt/format.h>

#include <cmath>
#include <list>

#include "base/text.h"
#include "dryfit/units.h"
#include "search/card_search.h"
#include "search/searches.h"

namespace dryfit {
namespace {

constexpr std::size_t kMostCardsListed = 10;

void check_search(Options options, const CheapestOptions& search) {
  if (search.tokens && search.samples)
    throw UsageError("--tokens and --samples both say how much work there is. Drop one.");
  for (const auto& [name, count] :
       {std::pair("tokens", search.tokens), {"samples", search.samples}, {"max-gpus", search.max_gpus}}) {
    if (count && *count < 1) throw UsageError(fmt::format("--{} must be at least 1, but is {}.", name, *count));
  }
  if (search.max_gpus && search.keeps_world_size)
    throw UsageError("--world-size fixes the number of GPUs, and --max-gpus only limits it. Drop one.");
  if (options.job.rank != 0)
    throw UsageError("--cheapest varies the number of GPUs, and predicts rank 0. Drop --rank.");
  if (search.max_gpus) validate(Job{.world_size = *search.max_gpus});
  if (!search.keeps_world_size) options.job.world_size = options.parallel.empty() ? 1 : 2;
  validate(options);
  if (!options.memory.empty() && (!search.keeps_gpu || !parse_memory(options.memory)))
    throw UsageError("--cheapest compares the cards' own memory. Drop --memory, or give it a size and name one --gpu.");
}

// Without prices, an hour of any card costs the same.
std::vector<Price> cards_to_search(const Options& options, const CheapestOptions& search,
                                   std::vector<std::string>& notes) {
  std::vector<Price> cards;
  std::map<std::string, std::size_t> places;
  std::set<std::string> repeated;
  for (const Price& price : search.prices.prices) {
    const std::string name = find_gpu(price.gpu).name;
    if (!(price.per_hour > 0) || !std::isfinite(price.per_hour))
      throw UsageError(fmt::format("The price of {} must be above zero, but is {}.", name, price.per_hour));
    const auto [place, is_new] = places.try_emplace(name, cards.size());
    if (is_new) {
      cards.push_back(price);
    } else {
      if (price.per_hour != cards[place->second].per_hour) repeated.insert(name);
      if (price.per_hour < cards[place->second].per_hour) cards[place->second] = price;
    }
  }
  if (!repeated.empty())
    notes.push_back(
        fmt::format("Of several prices for {}, the lowest counts.", join({repeated.begin(), repeated.end()}, ", ")));
  if (search.keeps_gpu) {
    const std::string name = find_gpu(options.gpu).name;
    if (!cards.empty() && !places.contains(name))
      throw UsageError(fmt::format("There is no price for {}. Add one, or drop --gpu.", name));
    return {{options.gpu, cards.empty() ? 1 : cards[places[name]].per_hour}};
  }
  if (cards.empty()) {
    for (const Gpu& gpu : gpus()) cards.push_back({gpu.name, 1});
  }
  return cards;
}

void size_the_work(CheapestTask& task, const Trial& trial) {
  constexpr std::int64_t kUsualTokens = 1'000'000'000;
  constexpr std::int64_t kUsualSamples = 1'000'000;
  const std::int64_t seq = trial.facts.seq.value_or(0);
  Cheapest& result = task.result;
  if (!trial.facts.batch)
    throw UsageError(
        fmt::format("--cheapest varies the batch, but the inputs of {} are fixed. Use a function that takes `batch`.",
                    result.title));
  if (result.tokens && seq == 0)
    throw UsageError(fmt::format("{} takes no tokens. Give the work as --samples N.", result.title));
  if (!result.tokens && !result.samples)
    (seq > 0 ? result.tokens : result.samples) = seq > 0 ? kUsualTokens : kUsualSamples;
  task.samples = result.tokens ? static_cast<double>(*result.tokens) / static_cast<double>(seq)
                               : static_cast<double>(*result.samples);
}

void rank_by_cost(std::vector<SetUp>& set_ups) {
  std::ranges::stable_sort(set_ups, {}, [](const SetUp& each) { return each.cost.value_or(each.gpu_hours); });
}

// What it costs to finish sooner: the cheapest card again, with twice and four times the GPUs.
void add_faster_set_ups(CheapestTask& task, std::list<CardSearch>& searches) {
  if (task.result.set_ups.empty()) return;
  const SetUp cheapest = task.result.set_ups.front();
  CardSearch& search =
      *std::ranges::find(searches, cheapest.gpu, [](const CardSearch& each) { return each.gpu().name; });
  for (const std::int64_t gpus : {2 * cheapest.world_size, 4 * cheapest.world_size}) {
    const auto is_listed = [&](const SetUp& each) { return each.gpu == cheapest.gpu && each.world_size == gpus; };
    if (gpus > search.most_gpus() || std::ranges::any_of(task.result.set_ups, is_listed)) continue;
    try {
      search.find_one_with(gpus);
    } catch (const Error& error) {
      task.result.notes.emplace_back(first_line(error.what()));
      return;
    }
  }
}

}  // namespace

Cheapest find_cheapest(Evaluator&& evaluator, const Options& options, const CheapestOptions& search) {
  check_search(options, search);
  Cheapest result{.tokens = search.tokens, .samples = search.samples, .notes = search.prices.notes};
  // Finding the model can take seconds of imports, so a wrong card is reported first.
  const std::vector<Price> cards = cards_to_search(options, search, result.notes);
  result.title = evaluator.title();
  CheapestTask task{.evaluator = evaluator, .options = options, .search = search, .result = result};
  std::map<bool, Forecast> forecasts;  // Cards before Ampere have neither bf16 nor flash attention.
  std::list<CardSearch> searches;
  std::multimap<double, CardSearch*> by_promise;
  std::exception_ptr failure;
  const auto leave_out = [&](const CardSearch& card, std::string_view reason) {
    result.left_out.push_back({card.gpu().name, std::string(first_line(reason))});
  };
  for (const Price& price : cards) {
    Options on_this = options;
    on_this.gpu = price.gpu;
    Forecast& forecast =
        forecasts.try_emplace(find_gpu(price.gpu).architecture() >= 80, evaluator, on_this).first->second;
    CardSearch& card = searches.emplace_back(task, forecast, price);
    try {
      by_promise.emplace(card.promise(), &card);
    } catch (const Error& error) {
      failure = std::current_exception();
      leave_out(card, error.what());
    }
  }
  // A model that fails on every card has a fault of its own.
  if (by_promise.empty()) std::rethrow_exception(failure);
  size_the_work(task, by_promise.begin()->second->first_run());
  std::multiset<double> scores;
  for (const auto& [promise, card] : by_promise) {
    const double worst = scores.size() < kMostCardsListed ? std::numeric_limits<double>::infinity()
                                                          : *std::next(scores.begin(), kMostCardsListed - 1);
    try {
      if (const std::optional<double> score = card->find_cheapest(worst)) {
        scores.insert(*score);
      } else {
        leave_out(*card, card->obstacle());
      }
    } catch (const Error& error) {
      leave_out(*card, error.what());
    }
  }
  rank_by_cost(result.set_ups);
  add_faster_set_ups(task, searches);
  rank_by_cost(result.set_ups);
  result.runs = evaluator.runs();
  return result;
}

}  // namespace dryfit
