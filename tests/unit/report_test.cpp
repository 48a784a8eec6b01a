#include <fmt/format.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <tuple>

#include "launcher/report/goodput.hpp"
#include "launcher/report/history.hpp"
#include "launcher/report/markup.hpp"
#include "launcher/report/page.hpp"
#include "launcher/report/wording.hpp"

namespace idistrun::report {
namespace {

using Catch::Matchers::ContainsSubstring;
using Kind = LoggedCause::Kind;

// Writes a log in which each node has one worker. Times are seconds since its start.
struct Story {
  Story& event(int time, const std::string& host, const char* kind, const std::string& fields) {
    text += fmt::format(R"({{"version":1,"time":{},"event":"{}","host":"{}","run_id":"none",{}}}{})", 1000000 + time,
                        kind, host, fields, '\n');
    return *this;
  }
  Story& launch(int time, const std::string& host) { return event(time, host, "launch", R"("program":"train")"); }
  // Its worker starts a second later.
  Story& begin(int time, const std::string& host, int generation, int rank, int nodes, const std::string& reason = "",
               int restarts = 0) {
    event(time, host, "generation",
          fmt::format(R"("generation":{0},"restarts":{4},"nodes":{2},"world_size":{2},"node_rank":{1},)"
                      R"("first_rank":{1},"workers":1,"reason":"{3}")",
                      generation, rank, nodes, reason, restarts));
    return event(time + 1, host, "start", fmt::format(R"("generation":{},"rank":{})", generation, rank));
  }
  Story& exit(int time, const std::string& host, int generation, int rank, int code) {
    return event(time, host, "exit", fmt::format(R"("generation":{},"rank":{},"code":{})", generation, rank, code));
  }
  // At one step a second.
  Story& steps(int time, const std::string& host, int generation, int rank, int first, int last) {
    return event(time, host, "progress",
                 fmt::format(R"("generation":{},"rank":{},"first_step":{},"step":{},"stepping_seconds":{})", generation,
                             rank, first, last, last - first));
  }
  Story& warn(int time, const std::string& host, const std::string& words) {
    return event(time, host, "warning", fmt::format(R"("text":"{}")", words));
  }
  Story& end(int time, const std::string& host, int code, const std::string& words = "") {
    return event(time, host, "verdict", fmt::format(R"("code":{},"text":"{}")", code, words));
  }

  std::vector<History> jobs() {
    log = {};
    log.begin_file("events");
    log.add(text);
    log.end_file();
    std::vector<History> all;
    for (const Launchers& launchers : sort_into_jobs(log.launchers())) all.push_back(history_of(launchers));
    return all;
  }
  History job() {
    const std::vector<History> all = jobs();
    REQUIRE(all.size() == 1);
    return all[0];
  }

  std::string text;
  EventLog log;
};

Story two_nodes() {
  Story story;
  story.launch(0, "n1").launch(0, "n2").begin(0, "n1", 0, 0, 2).begin(0, "n2", 0, 1, 2);
  return story;
}

TEST_CASE("time is lost from the first failure until the last new worker, and not from an early success") {
  Story story = two_nodes();
  const std::string reason = "rank 1 on n2 (pid 7) exited with code 3";
  story.exit(50, "n1", 0, 0, 0).exit(100, "n2", 0, 1, 3);
  story.begin(110, "n1", 1, 0, 2, reason, 1).begin(111, "n2", 1, 1, 2, reason, 1);
  const History job = story.job();
  CHECK(job.lost().count() == 12);
  CHECK(job.count(GenerationHistory::Next::restart) == 1);
  CHECK((job.nodes[0].faults == 0 && job.nodes[1].faults == 1));
  CHECK((!job.verdict && job.generations[1].is_running && job.gaps.empty()));
}

TEST_CASE("steps that a later generation goes back on are done again, and their time is not useful") {
  Story story = two_nodes();
  const auto restart = [&](int time, int generation) {
    story.exit(time, "n2", generation - 1, 1, 3);
    story.begin(time, "n1", generation, 0, 2, "failed", generation)
        .begin(time, "n2", generation, 1, 2, "failed", generation);
  };
  story.steps(100, "n1", 0, 0, 1, 89).steps(100, "n2", 0, 1, 1, 90);
  restart(100, 1);
  const auto figures = [&] {
    const Goodput goodput = goodput_of(story.end(400, "n1", 0).job()).value();
    return std::tuple(goodput.steps, goodput.redone, goodput.useful.count());
  };
  SECTION("from a checkpoint") {
    story.steps(300, "n1", 1, 0, 51, 200);
    CHECK(figures() == std::tuple(240, 40, 200));
  }
  SECTION("from the next step") {
    story.steps(300, "n1", 1, 0, 91, 200);
    CHECK(figures() == std::tuple(200, 0, 200));
  }
  SECTION("twice from one checkpoint, with a generation that made no step") {
    story.steps(130, "n1", 1, 0, 51, 70);
    restart(130, 2);
    restart(140, 3);
    story.steps(300, "n1", 3, 0, 51, 200);
    CHECK(figures() == std::tuple(260, 60, 200));
  }
  SECTION("unless the steps start over") {
    CHECK_FALSE(goodput_of(story.event(300, "n1", "progress", R"("generation":1,"rank":0,"step":5)").job()));
  }
}

TEST_CASE("a hang and a silence are lost time from their start") {
  Story story = two_nodes();
  SECTION("a hang") {
    story.exit(1000, "n1", 0, 0, 143);
    story.begin(1009, "n1", 1, 0, 1,
                "rank 1 on n2 (pid 7) hung past --hang-timeout: it is late; rank 0 has waited 600 s");
    CHECK(story.job().lost().count() == 610);
  }
  SECTION("a silent coordinator, after a break that healed") {
    story.warn(110, "n1", "n2 has been silent for 10 s").warn(120, "n1", "the coordinator answers again");
    story.warn(942, "n1", "n2 has been silent for 10 s");
    story.warn(1000, "n1", "lost the coordinator on n2: it was silent for 60 s").exit(1000, "n1", 0, 0, 143);
    CHECK(story.begin(1031, "n1", 1, 0, 1, "n2, the coordinator, was lost").job().lost().count() == 100);
  }
}

TEST_CASE("in a log without causes the launcher's words give them, and a worker's do not") {
  const auto cause_in = [](const std::string& words) {
    return two_nodes().end(9, "n1", 1, words).job().verdict->cause;
  };
  const LoggedCause lost = cause_in("root cause: node 1 on n2 (ranks 4-7) was lost: it was silent for 60 s");
  CHECK((lost.kind == Kind::node_lost && lost.node == "n2" && lost.stall_seconds == 60));
  CHECK(cause_in("root cause: the launcher on n1 received SIGTERM").kind == Kind::stopped);
  CHECK(cause_in("--time-limit ran out before the job started").kind == Kind::stopped);
  CHECK(cause_in("n3 and 2 more have joined").kind == Kind::node_joined);
  CHECK(cause_in("n3 has left").kind == Kind::node_left);
  const LoggedCause failure =
      cause_in(R"(rank 5 on n2 (pid 1) exited with code 1\n  n1 was lost: it was silent for 9 s)");
  CHECK(
      (failure.kind == Kind::worker_failed && failure.node == "n2" && failure.rank == 5 && failure.stall_seconds == 0));
  CHECK(cause_in("other words").kind == Kind::other);
}

TEST_CASE("a logged cause counts, whatever the words say") {
  const std::string fields = R"("code":124,"text":"n2 was lost","cause":{"kind":"hang","node":"n1","rank":0})";
  const LoggedCause cause = two_nodes().event(9, "n1", "verdict", fields).job().verdict->cause;
  CHECK((cause.kind == Kind::hang && cause.node == "n1" && cause.rank == 0));
}

TEST_CASE("jobs of one run id are told apart, and a node that comes back is not a new job") {
  Story story = two_nodes();
  SECTION("started again after kill -9, with the nodes swapped") {
    story.launch(5, "n1").launch(5, "n2").begin(5, "n1", 0, 1, 2).begin(5, "n2", 0, 0, 2);
    const std::vector<History> jobs = story.jobs();
    REQUIRE(jobs.size() == 2);
    CHECK((jobs[0].nodes[0].host == "n1" && jobs[1].nodes[0].host == "n2" && jobs[1].gaps.empty()));
  }
  SECTION("a node leaves, and is started again") {
    story.exit(9, "n1", 0, 0, 0).exit(9, "n2", 0, 1, 0).end(9, "n2", 0, "this node has left the job");
    CHECK(!story.job().verdict);
    story.begin(10, "n1", 1, 0, 1, "n2 has left").launch(5000, "n2").exit(5001, "n1", 1, 0, 0);
    story.begin(5002, "n1", 2, 0, 2, "n2 has joined").begin(5002, "n2", 2, 1, 2, "n2 has joined");
    const History job = story.job();
    CHECK((job.nodes.size() == 2 && job.nodes[1].launchers.size() == 2 && job.lost().count() == 4));
  }
  SECTION("the same log twice") {
    story.text += story.text;
    CHECK(story.job().generations[0].logged_nodes == 2);
  }
}

TEST_CASE("launchers that share a host and a log get a lane each") {
  Story story;
  const std::string reason = "rank 1 on n1 (pid 7) exited with code 3";
  story.launch(0, "n1").launch(1, "n1").begin(2, "n1", 0, 0, 2).begin(2, "n1", 0, 1, 2);
  story.exit(9, "n1", 0, 1, 3).exit(9, "n1", 0, 0, 143).end(9, "n1", 3, reason).end(9, "n1", 3, reason);
  const History job = story.job();
  REQUIRE(job.nodes.size() == 2);
  CHECK((job.nodes[1].twin == 2 && job.nodes[1].faults == 1 && job.verdict->code == 3 && job.messages.empty()));
}

TEST_CASE("what the logs lack is said, and is not counted as lost") {
  Story story;
  story.launch(0, "n1").begin(0, "n1", 0, 0, 3).exit(10, "n1", 0, 0, 143).begin(900, "n1", 4, 0, 3, "n1 has joined");
  const History job = story.job();
  CHECK(job.lost().count() == 0);
  REQUIRE(job.gaps.size() == 2);
  CHECK_THAT(job.gaps[0], ContainsSubstring("1 of the 3 nodes"));
  CHECK_THAT(job.gaps[1], ContainsSubstring("2 of the job's first 5 generations"));

  Story skewed;
  skewed.launch(0, "n1").begin(0, "n1", 0, 0, 2).launch(90, "n2").begin(90, "n2", 0, 1, 2);
  CHECK_THAT(skewed.job().gaps.at(0), ContainsSubstring("clock of n2 seems to be 1 min 30 s ahead"));
}

TEST_CASE("the page grows with the faults, and not with nodes times generations") {
  constexpr int nodes = 30, generations = 70, period = 12000;
  Story story;
  for (int node = 0; node < nodes; ++node) {
    const std::string host = fmt::format("n{}", node);
    story.launch(0, host);
    for (int number = 0; number < generations; ++number) {
      story.begin(number * period, host, number, node, nodes, number ? "rank 7 on n7 (pid 1) exited with code 1" : "",
                  number);
      story.exit((number + 1) * period - 9, host, number, node, 1);
    }
  }
  CHECK(story.job().lost().count() == 690);
  const std::string html = page(story.log);
  CHECK(html.size() < 120000);
  CHECK(html.find(">n7<") < html.find(">n0<"));
}

TEST_CASE("durations round into their next unit, and text is escaped and cut by whole characters") {
  CHECK(duration_text(Seconds(0.9996)) == "1 s");
  CHECK(duration_text(Seconds(59.97)) == "1 min");
  CHECK(duration_text(Seconds(3725)) == "1 h 2 min");
  CHECK(duration_text(Seconds(6.99 * 86400)) == "7 d");
  CHECK(as_piece("\x1b\xe2\x80\xae…") == R"(\x1b\u202e…)");
  CHECK(shortened("aéé", 2) == "a…");
}

}  // namespace
}  // namespace idistrun::report
