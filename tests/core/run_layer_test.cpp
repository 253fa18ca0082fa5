#include <gtest/gtest.h>

#include <csignal>
#include <numeric>

#include "base/secrets.h"
#include "base/text.h"
#include "command/rank_hub.h"
#include "sandbox/gate/request.h"
#include "steps/step_counter.h"
#include "steps/stopping.h"

namespace dryfit {
namespace {

using namespace std::chrono_literals;

TEST(Steps, OptimizersThatTakeTurnsShareAStepButOneThatReplacesAnotherDoesNot) {
  steps::StepCounter counter;
  for (const int optimizer : {1, 2, 1, 2, 1, 1}) {
    counter.note_backward();
    EXPECT_EQ(counter.end_step(optimizer), optimizer == 2);
  }
  EXPECT_TRUE(counter.end_step(1));  // No backward pass came between.
  counter.drop_optimizer(1);
  counter.note_backward();
  EXPECT_EQ(counter.would_begin(3, false), 5);
}

TEST(Steps, AnOptimizerIsBehindOnlyIfNoOtherTrainsItsParameters) {
  steps::StepCounter counter;
  for (const int optimizer : {1, 2, 3}) counter.add_optimizer(optimizer);
  counter.note_turn(1);
  EXPECT_EQ(counter.behind(1, {{1, {10, 11}}, {2, {11}}, {3, {12}}}), std::vector<std::int64_t>{3});
}

TEST(Stopping, WaitsForAnOptimizerFor32StepsAndForLookingAhead) {
  const auto stops = [](std::int64_t step, steps::Limit limit, bool is_behind, bool looks) {
    return steps::should_stop(step, limit, {[=] { return is_behind; }, [=] { return looks; }});
  };
  EXPECT_FALSE(stops(3, {3}, false, false));
  EXPECT_TRUE(stops(4, {3}, true, false));
  EXPECT_FALSE(stops(32, {3, true}, true, false));
  EXPECT_TRUE(stops(33, {3, true}, true, false));
  EXPECT_FALSE(stops(33, {3, true}, false, true));
  EXPECT_FALSE(stops(1000, {}, false, false));
}

TEST(Stopping, ALoopSpinsOnlyWithinOneStep) {
  steps::SpinWatch watch;
  for (int step = 0; step < 10; ++step) EXPECT_FALSE(watch.look("loop", step, false));
  for (int look = 2; look <= 5; ++look) EXPECT_EQ(watch.look("loop", 9, false), look == 5);
}

/// The signals that go out over two minutes, by the quarter second at which they do. -1 is the end.
std::map<int, int> signals_of(steps::Ending ending, const steps::Ending::Processes& processes) {
  std::map<int, int> sent;
  for (int tick = 0; tick < 480; ++tick) {
    const auto [signal, is_over] = ending.next(tick * 250ms, processes);
    if (signal != 0 || is_over) sent[tick] = is_over ? -1 : signal;
    if (is_over) break;
  }
  return sent;
}

TEST(Ending, WaitsForWorkOnTheGpuButNotForAServer) {
  using Sent = std::map<int, int>;
  EXPECT_EQ(signals_of({}, {}), (Sent{{0, -1}}));
  EXPECT_EQ(signals_of({}, {true, true, true}), Sent());
  EXPECT_EQ(signals_of({}, {true, false, true}), (Sent{{0, SIGTERM}, {8, -1}}));
  EXPECT_EQ(signals_of({}, {true, false, false}), (Sent{{120, SIGTERM}, {128, -1}}));
  steps::Ending interrupted;
  interrupted.interrupt(SIGHUP, false);
  EXPECT_EQ(signals_of(interrupted, {true, true, true}),
            (Sent{{1, SIGHUP}, {13, SIGRTMAX}, {133, SIGTERM}, {141, -1}}));
}

class JobOfRanks : public testing::Test {
 protected:
  using Request = command::Request;
  using Answer = std::shared_ptr<std::optional<command::Message>>;

  Answer ask(Request request, Json fields, std::string payload = {}) {
    const auto answer = std::make_shared<std::optional<command::Message>>();
    hub_.handle(request, {std::move(fields), std::move(payload)},
                [=](const command::Message& reply) { *answer = reply; });
    return answer;
  }
  Answer fetch(int rank, int peer, bool can_do_without = false) {
    return ask(Request::fetch, {{"rank", rank}, {"peer", peer}, {"key", "k"}, {"can_do_without", can_do_without}});
  }
  Json want(const std::vector<int>& ranks) { return ask(Request::want, {{"ranks", ranks}})->value().fields; }

  command::RankHub hub_{0, Json::array({"even", "odd"}), "outputs", /*shows_output=*/true};
};

TEST_F(JobOfRanks, EachStartsOnceAndTheServerEndsAfterTheLast) {
  EXPECT_EQ(want({0, 3})["allowed"], true);
  EXPECT_EQ(want({3})["allowed"], true);
  EXPECT_EQ(ask(Request::next_task, Json::object())->value().fields["task"]["program"], "odd");
  const Answer next = ask(Request::next_task, Json::object());
  hub_.end(0, "finished");
  EXPECT_FALSE(next->has_value());
  ask(Request::exited, {{"task", 3}, {"status", 0}});
  EXPECT_TRUE(next->value().fields["task"].is_null());
}

TEST_F(JobOfRanks, TooManyAreRefusedAndNoneStarts) {
  std::vector<int> ranks(65);
  std::iota(ranks.begin(), ranks.end(), 0);
  EXPECT_EQ(want(ranks)["allowed"], false);
  EXPECT_EQ(ask(Request::running, Json::object())->value().fields["ranks"], Json::array({0}));
}

TEST_F(JobOfRanks, AFetchWaitsForThePostOrThePeersEnd) {
  const Answer early = fetch(0, 1);
  const Answer vain = fetch(2, 3);
  EXPECT_FALSE(early->has_value());
  ask(Request::post, {{"rank", 1}, {"key", "k"}}, "values");
  hub_.end(3, "stopped");
  EXPECT_EQ(early->value().payload, "values");
  EXPECT_EQ(fetch(4, 1)->value().payload, "values");
  EXPECT_EQ(vain->value().fields["has_ended"], true);
}

TEST_F(JobOfRanks, AProbeIsUnknownToTheRanksAndWaitsForNone) {
  ask(Request::probe, {{"peer", 1}, {"seconds", 60}});
  EXPECT_EQ(ask(Request::next_task, Json::object())->value().fields["task"]["rank"], 1);
  EXPECT_EQ(ask(Request::running, Json::object())->value().fields["ranks"], Json::array({0}));
  EXPECT_EQ(fetch(-1, 0, true)->value().fields["found"], false);
}

TEST_F(JobOfRanks, InACircleOnlyTheOneThatCanDoWithoutGivesUp) {
  const std::array answers{fetch(0, 1), fetch(1, 2, true), fetch(2, 0)};
  EXPECT_EQ(answers[1]->value().fields["found"], false);
  EXPECT_FALSE(answers[0]->has_value() || answers[2]->has_value());
}

TEST_F(JobOfRanks, AmongEqualsInACircleTheLowestGivesUpWhicheverCameFirst) {
  const std::array answers{fetch(0, 1), fetch(1, 0), fetch(3, 2), fetch(2, 3)};
  EXPECT_TRUE(answers[0]->has_value() && answers[3]->has_value());
  EXPECT_FALSE(answers[1]->has_value() || answers[2]->has_value());
}

TEST(Protocol, AMessageThatIsCutShortIsNone) {
  const std::string bytes = command::encode({{{"request", "post"}}, std::string("a\n\0b", 4)});
  EXPECT_EQ(command::decode(bytes).value().payload.size(), 4);
  for (std::size_t size = 0; size < bytes.size(); ++size) EXPECT_FALSE(command::decode(bytes.substr(0, size)));
}

/// What the gate would send on, given a byte at a time.
std::string passed_on(std::string_view sent) {
  gate::RequestReader reader;
  for (const char& byte : sent) {
    if (!reader.feed({&byte, 1})) break;
  }
  std::string text;
  for (const gate::Request& request : reader.finished) text += request.only_reads() ? request.text() : "";
  return text;
}

TEST(Gate, PassesOnlyRequestsThatRead) {
  const auto passes = [](const std::string& start, const std::string& body = "") {
    return !passed_on(start + "\r\nContent-Length: " + std::to_string(body.size()) + "\r\n\r\n" + body).empty();
  };
  EXPECT_TRUE(passes("POST /api/datasets/own/rows/paths-info/main HTTP/1.1"));
  EXPECT_TRUE(passes("POST http://host/mirror/api/models/gpt2/paths-info/main HTTP/1.1"));
  EXPECT_TRUE(passes("POST /r.git/info/lfs/objects/batch HTTP/1.1", R"({"operation": "download"})"));
  EXPECT_FALSE(passes("POST /r.git/info/lfs/objects/batch HTTP/1.1", R"({"operation": "upload"})"));
  EXPECT_FALSE(passes("POST /api/models/own/paths-info/commit/main HTTP/1.1"));
  EXPECT_FALSE(passes("POST /upload?name=/git-upload-pack HTTP/1.1"));
  EXPECT_FALSE(passes("POST /token HTTP/1.1\r\nHost: localhost"));
  EXPECT_FALSE(passes("GET /model HTTP/1.1\r\nX-HTTP-Method-Override: DELETE"));
  EXPECT_FALSE(passes("GET /chat HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket"));
}

TEST(Gate, AWriteBetweenReadsIsTakenOut) {
  const std::string read = "GET /a HTTP/1.1\r\nHost: h\r\n\r\n";
  EXPECT_EQ(passed_on(read + "PUT /a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n" + read),
            read + read);
}

TEST(SecretWords, AreHiddenByTheirNameOrTheirForm) {
  const auto shown = [](const std::vector<std::string>& words) { return Secrets(words, {}).command(); };
  EXPECT_EQ(shown({"HF_TOKEN=a b", "x.py", "--hub_token", "c", "--password=d"}),
            "HF_TOKEN=*** x.py --hub_token *** --password=***");
  EXPECT_EQ(shown({"bash", "-c", "export WANDB_API_KEY='a b'; curl -u me:pw -H 'Authorization: Bearer c' x"}),
            "bash -c export WANDB_API_KEY='***'; curl -u me:*** -H 'Authorization: Bearer ***' x");
  EXPECT_EQ(shown({"x.py", "https://me:pw@host/a?sig=b&c=d", R"({"api_key": "e"})", "hf_" + std::string(34, 'x')}),
            R"(x.py https://me:***@host/a?sig=***&c=d {"api_key": "***"} ***)");
  EXPECT_EQ(shown({"sh", "-c", "x --token \\\n a -H 'authorization: bearer b' -ume:c; sshpass -p d x me:e/f@tcp(h)"}),
            "sh -c x --token \\\n *** -H 'authorization: bearer ***' -ume:*** sshpass -p *** x me:***@tcp(h)");
  EXPECT_EQ(shown({"--text_key", "content", "content/a", "http://h:80/a@b", "https://tok@h"}),
            "--text_key *** content/a http://h:80/a@b https://***@h");
  const std::string plain = "x.py --max-tokens 8 --tokenizer gpt2 --pad_token <pad> --model meta-llama/Meta-Llama-3-8B";
  EXPECT_EQ(shown(split(plain, ' ')), plain);
}

}  // namespace
}  // namespace dryfit
