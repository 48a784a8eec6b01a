#include "launcher/remote/status_rounds.hpp"

#include <array>
#include <catch2/catch_test_macros.hpp>

#include "launcher/remote/outcome.hpp"

namespace idistrun::remote {
namespace {

using namespace std::chrono_literals;
using ReportKind = control::NodeReport::Kind;

// Plays the remote launcher. Each node has the remote process of its own number.
struct StatusRun {
  explicit StatusRun(int nodes) {
    for (int node = 0; node < nodes; ++node) say(node, ReportKind::started);
  }

  std::string ask() {
    round = rounds.begin(false, now).value();
    return after();
  }
  void say(int node, ReportKind kind, const std::string& text = "") {
    rounds.hear(node, {kind, node, round, text}, now);
  }

  // What is done, in words.
  std::string after(std::chrono::seconds time = 0s) {
    constexpr std::array endings{"answered ", "no workers", "silence", "too large"};
    std::string text;
    for (const StatusRounds::Action& action : rounds.advance(now += time)) {
      if (const auto* asked = std::get_if<StatusRounds::Ask>(&action)) text += "ask " + std::to_string(asked->process);
      if (const auto* end = std::get_if<StatusRounds::Conclude>(&action))
        text += endings.at(static_cast<int>(end->kind)) + end->answer;
    }
    CHECK(rounds.deadline().value_or(now + 1s) > now);
    return text;
  }

  StatusRounds rounds;
  StatusRounds::Time now;
  int round = 0;
};

}  // namespace

TEST_CASE("a node that has taken the question is left to survey the job alone") {
  StatusRun run(3);
  CHECK(run.ask() == "ask 0");
  run.say(0, ReportKind::status_taken);
  CHECK(run.after(6s).empty());
  run.say(0, ReportKind::status_part, "all ");
  run.say(1, ReportKind::status, "unasked");
  run.say(0, ReportKind::status, "well");
  CHECK(run.after() == "answered all well");
  CHECK_FALSE(run.rounds.deadline());
}

TEST_CASE("a silent node is passed over, and asked last the next time") {
  StatusRun run(2);
  CHECK(run.ask() == "ask 0");
  CHECK(run.after(1s) == "ask 1");
  run.say(1, ReportKind::status, "well");
  CHECK(run.after() == "answered well");
  CHECK(run.ask() == "ask 1");
  CHECK(run.after(1s) == "ask 0");
  CHECK(run.after(1s).empty());
  CHECK(run.after(4s) == "silence");
}

TEST_CASE("a node that has no workers, or goes, makes way for the next at once") {
  CHECK(StatusRun(0).ask() == "no workers");
  StatusRun run(3);
  CHECK(run.ask() == "ask 0");
  run.say(0, ReportKind::status);
  CHECK(run.after() == "ask 1");
  run.rounds.ended(1);
  CHECK(run.after() == "ask 2");
  run.say(2, ReportKind::verdict);
  CHECK(run.after() == "no workers");
}

TEST_CASE("answers and rounds have limits") {
  StatusRun run(1);
  run.ask();
  run.say(0, ReportKind::status_part, std::string(control::status_answer_limit + 1, 'x'));
  CHECK(run.after() == "too large");
  for (int i = 0; i < 16; ++i) run.ask();
  CHECK_FALSE(run.rounds.begin(false, run.now));
}

TEST_CASE("a message of the job is shown once each time that the nodes have it") {
  const job::RemoteSpec spec;
  JobOutcome outcome(spec);
  std::string shown;
  for (const int node : {0, 1, 0, 2, 1, 2, 2, 0})
    shown += outcome.hear({ReportKind::of_job, node, 0, "H"}).value_or("-");
  CHECK(shown == "H-H---H-");
}

}  // namespace idistrun::remote
